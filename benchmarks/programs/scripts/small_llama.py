"""The model and the data that several of the programs train. The model is a folder with a config and no weights."""

import tempfile

import torch
import transformers

SIZES = {"vocab_size": 32000, "hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}


def folder(kind=transformers.LlamaConfig, **changes):
    path, changes["architectures"] = tempfile.mkdtemp(), [kind.__name__.replace("Config", "ForCausalLM")]
    kind(**SIZES | changes, num_attention_heads=16, use_cache=False, dtype="bfloat16").save_pretrained(path)
    return path


def model(**options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder(), **options).train()


def samples(count):
    return [{"input_ids": each, "labels": each} for each in torch.randint(3, 32000, (count, 1024))]


def arguments(kind=transformers.TrainingArguments, **changes):
    usual = {
        "per_device_train_batch_size": 4,
        "max_steps": 5,
        "save_strategy": "no",
        "report_to": [],
        "bf16": True,
    }
    return kind(tempfile.mkdtemp(), **usual | changes)
