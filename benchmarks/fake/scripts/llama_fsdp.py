"""Llama 3 8B under FSDP2, as people write it: built on the CPU, compiled, sharded, and trained from a DataLoader."""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
model = LlamaForCausalLM(
    LlamaConfig(vocab_size=128_256, intermediate_size=14_336, num_key_value_heads=8, use_cache=False)
)
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for layer in model.model.layers:
    if "--eager" not in sys.argv:
        layer.compile()
    fully_shard(layer, mp_policy=policy)
fully_shard(model, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

data = TensorDataset(torch.randint(0, 32000, (2048, 2048)))
loader = DataLoader(data, batch_size=2, sampler=DistributedSampler(data), num_workers=2, pin_memory=True)
for step, (tokens,) in enumerate(loader):
    tokens = tokens.cuda(non_blocking=True)
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0:
        print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
