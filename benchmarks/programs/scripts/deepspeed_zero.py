"""DeepSpeed's own engine and fused Adam, or with --trainer the Trainer on top of it."""

import argparse

import deepspeed
import small_llama
import torch
import transformers

parser = argparse.ArgumentParser()
parser.add_argument("--local_rank", type=int, required=True)
parser.add_argument("--stage", type=int)
parser.add_argument("--offload", action="store_true")
parser.add_argument("--fp16", action="store_true")
parser.add_argument("--trainer", action="store_true")
args = parser.parse_args()
config = {
    "train_micro_batch_size_per_gpu": 4,
    "fp16" if args.fp16 else "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 5e-5}},
    "zero_optimization": {"stage": args.stage, "overlap_comm": True, "sub_group_size": 2**22},
}
if args.offload:
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
if args.trainer:
    settings = small_llama.arguments(deepspeed=config)
    transformers.Trainer(small_llama.model(), settings, train_dataset=small_llama.samples(160)).train()
else:
    model = small_llama.model()
    groups = [{"params": [each for each in model.parameters() if each.dim() == dim]} for dim in (1, 2)]
    engine, *_ = deepspeed.initialize(model=model, model_parameters=groups, config=config)
    for batch in torch.utils.data.DataLoader(small_llama.samples(20), batch_size=4):
        engine.backward(engine(**{name: each.to(engine.device) for name, each in batch.items()}).loss)
        engine.step()
