"""torchtitan's own trainer, with a tokenizer and texts where its debug model looks for them."""

import json
import os
import tempfile
from pathlib import Path

import tokenizers
from torchtitan.train import main

os.chdir(tempfile.mkdtemp())
for name in ("tokenizer", "c4_test"):
    Path("tests/assets", name).mkdir(parents=True)
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, "word"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
words.save("tests/assets/tokenizer/tokenizer.json")
Path("tests/assets/tokenizer/tokenizer_config.json").write_text(
    json.dumps({"bos_token": "<s>", "eos_token": "</s>"})
)
Path("tests/assets/c4_test/data.json").write_text((json.dumps({"text": "word " * 2047}) + "\n") * 128)
main()
