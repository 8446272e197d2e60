"""Train a model of this shape with torchtitan 0.3, on made-up text. All other flags are torchtitan's own."""

import json
import logging
import os
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

from torchtwin.errors import TorchtwinError
from torchtwin.models import config_path, read_model
from torchtwin.models.torchtitan import torchtitan_family
from torchtwin.titan import jobs


def main(arguments: Sequence[str]) -> int:
    parser = ArgumentParser(prog="python -m torchtwin.titan", description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face config, its folder, or a name on the hub"
    )
    parser.add_argument("--dtype", choices=["fp8", "mxfp8"], help="of the layers' GEMMs")
    parser.add_argument("--dispatcher", choices=["standard", "deepep"], default="standard")
    parser.add_argument("--training.seq_len", dest="seq", type=int, default=2048)
    options, others = parser.parse_known_args(arguments)
    try:
        model = read_model(config_path(options.model), options.model)
        if not torchtitan_family(model):
            raise TorchtwinError(f"torchtitan has no model of the structure of {options.model}.")
        if not find_spec("torchtitan"):
            raise TorchtwinError("torchtitan is not installed. Run `pip install torchtitan==0.3.0`.")
    except TorchtwinError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    train = import_module("torchtitan.train")
    tokenizer = import_module("torchtitan.components.tokenizer").HuggingFaceTokenizer
    # Each rank has one text, and would be warned of every time that it comes round.
    logging.getLogger().addFilter(lambda record: "re-looped" not in record.getMessage())
    tokenizer.encode = cache(tokenizer.encode)  # A plan is without loading.
    with tempfile.TemporaryDirectory() as folder:
        _make_up_text(Path(folder), options.seq)
        jobs.current = jobs.job_for(model, options, Path(folder))
        sys.argv[1:] = ["--module", jobs.__name__, "--config", jobs.planned.__name__, *others]
        train.main()
    return 0


def _make_up_text(folder: Path, seq: int) -> None:
    """Each text fills a sequence, so that no mask spares any attention."""
    tokenizers = import_module("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<s>": 0, "</s>": 1, "word": 2}, "word"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"}))
    (folder / "texts").mkdir()
    count = int(os.environ.get("WORLD_SIZE", "1"))
    (folder / "texts/data.json").write_text((json.dumps({"text": "word " * (seq - 1)}) + "\n") * count)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
