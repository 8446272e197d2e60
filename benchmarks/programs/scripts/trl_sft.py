"""TRL's SFTTrainer, given the model by its name, with its default loss."""

import datasets
import small_llama
import tokenizers
import transformers
import trl

words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2}, "<unk>"))
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="</s>", pad_token="<unk>")
data = datasets.Dataset.from_list(
    [{"input_ids": each["input_ids"].tolist()} for each in small_llama.samples(32)]
)
settings = small_llama.arguments(trl.SFTConfig, gradient_checkpointing=False)
trl.SFTTrainer(small_llama.folder(), settings, train_dataset=data, processing_class=tokenizer).train()
