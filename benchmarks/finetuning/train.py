"""Fine-tuning with Hugging Face's Trainer on packed sequences, set up as fms-acceleration's benchmark was."""

import argparse
import json
import os

import torch
from peft import LoraConfig, get_peft_model
from peft.utils.other import fsdp_auto_wrap_policy
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--config", type=json.loads, required=True)
parser.add_argument("--batch", type=int, required=True)
parser.add_argument("--seq", type=int, required=True)
parser.add_argument("--lora", type=json.loads)
options = parser.parse_args()
ranks, steps = int(os.environ.get("WORLD_SIZE", "1")), 3  # Those after the recorded one would only repeat it.

config = AutoConfig.for_model(**options.config)
model = AutoModelForCausalLM.from_config(
    config, torch_dtype=torch.bfloat16, attn_implementation="flash_attention_2"
)
if options.lora:
    model.enable_input_require_grads()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options.lora))

text = torch.randint(config.vocab_size, (options.seq,))
arguments = TrainingArguments(
    "out",
    per_device_train_batch_size=options.batch,
    max_steps=steps,
    gradient_checkpointing=True,
    optim="adamw_torch",
    weight_decay=0.01,
    logging_steps=10,
    save_strategy="no",
    report_to="none",
    fsdp="full_shard auto_wrap" if ranks > 1 else "",
    fsdp_config={"backward_prefetch": "backward_pre", "use_orig_params": "false"} if ranks > 1 else None,
)
data = [{"input_ids": text, "labels": text}] * (steps * options.batch * ranks)
trainer = Trainer(model, arguments, train_dataset=data)
if options.lora and ranks > 1:
    trainer.accelerator.state.fsdp_plugin.auto_wrap_policy = fsdp_auto_wrap_policy(model)
trainer.train()
