"""LoRA on every linear layer, under the Trainer. With --4bit, QLoRA with a paged 8-bit optimizer."""

import sys

import peft
import small_llama
import torch
import transformers

if "--4bit" in sys.argv:
    quantized = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=torch.bfloat16,
        bnb_4bit_use_double_quant=True,
    )
    model = small_llama.model(quantization_config=quantized)
    model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    settings = small_llama.arguments(optim="paged_adamw_8bit")
else:
    model, settings = small_llama.model(), small_llama.arguments()
model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
transformers.Trainer(model, settings, train_dataset=small_llama.samples(32)).train()
