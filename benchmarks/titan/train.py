"""Llama trained as torchtitan trained it in its published runs: `train.py SETTINGS`, which are JSON."""

import json
import os
import sys
from collections import Counter
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate, Shard, parallel
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

run = SimpleNamespace(**json.loads(sys.argv[1]))
aten = torch.ops.aten
SAVED = {
    aten.mm.default,
    aten._scaled_dot_product_flash_attention.default,
    torch.ops._c10d_functional.reduce_scatter_tensor.default,
    aten.max.default,  # float8's scales
}


class PlainNorm(nn.RMSNorm):
    def forward(self, x):
        wide = x.float()
        return (wide * (wide.square().mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * self.weight


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def norm():
    return (nn.RMSNorm if run.fused_norm else PlainNorm)(run.hidden, 1e-5)


def rotated(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns[:, None]).flatten(3).type_as(x)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.out = linear(run.hidden, run.hidden), linear(run.hidden, run.hidden)
        self.k, self.v = (linear(run.hidden, run.kv_heads * run.head_dim) for _ in range(2))

    def forward(self, x, turns):
        q, k, v = (each(x).unflatten(-1, (-1, run.head_dim)) for each in (self.q, self.k, self.v))
        q, k = rotated(q, turns), rotated(k, turns)
        k, v = (
            each[:, :, :, None].expand(-1, -1, -1, run.heads // run.kv_heads, -1).flatten(2, 3)
            for each in (k, v)
        )
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            mixed = functional.scaled_dot_product_attention(
                *(each.transpose(1, 2) for each in (q, k, v)), is_causal=True
            )
        return self.out(mixed.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = linear(run.hidden, run.ffn), linear(run.hidden, run.ffn)
        self.down = linear(run.ffn, run.hidden)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first_norm, self.attention, self.second_norm, self.mlp = (
            norm(),
            Attention(),
            norm(),
            FeedForward(),
        )

    def forward(self, x, turns):
        x = x + self.attention(self.first_norm(x), turns)
        return x + self.mlp(self.second_norm(x))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.layers = (
            nn.Embedding(run.vocab, run.hidden),
            nn.ModuleList(Block() for _ in range(run.layers)),
        )
        self.norm, self.head = norm(), linear(run.hidden, run.vocab)

    def forward(self, tokens, turns):
        x = self.embedding(tokens)
        for layer in self.layers:
            x = layer(x, turns)
        return self.head(self.norm(x))


def every_other_product():
    products = Counter()

    def policy(context, operator, *args, **kwargs):
        products[context.is_recompute] += operator is aten.mm.default
        is_saved = operator in SAVED and (
            operator is not aten.mm.default or products[context.is_recompute] % 2
        )
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def split_tensors(model, mesh):
    columns, rows, gathered = parallel.ColwiseParallel, parallel.RowwiseParallel, parallel.PrepareModuleInput
    ends = {
        "embedding": rows(input_layouts=Replicate(), output_layouts=Shard(1)),
        "norm": parallel.SequenceParallel(),
        "head": columns(input_layouts=Shard(1), output_layouts=Shard(-1), use_local_output=False),
    }
    parallel.parallelize_module(model, mesh, ends)
    if run.precision == "tensorwise":
        from torchao.float8 import float8_tensor_parallel as float8

        columns, rows = float8.Float8ColwiseParallel, float8.Float8RowwiseParallel
        gathered = float8.PrepareFloat8ModuleInput
    for layer in model.layers:
        plan = {
            **{name: parallel.SequenceParallel() for name in ("first_norm", "second_norm")},
            "attention": gathered(input_layouts=(Shard(1), None), desired_input_layouts=(Replicate(), None)),
            "mlp": gathered(input_layouts=(Shard(1),), desired_input_layouts=(Replicate(),)),
            **{
                name: columns()
                for name in ("attention.q", "attention.k", "attention.v", "mlp.gate", "mlp.up")
            },
            **{name: rows(output_layouts=Shard(1)) for name in ("attention.out", "mlp.down")},
        }
        parallel.parallelize_module(layer, mesh, plan)


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (run.dp, run.tp), mesh_dim_names=("dp", "tp"))
with torch.device("meta"):
    model = Llama()
if run.precision != "bf16":
    from torchao import float8

    recipe = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True)
    recipe = recipe if run.precision == "tensorwise" else recipe.from_recipe_name(run.precision)
    float8.convert_to_float8_training(model.layers, config=recipe)
if run.tp > 1:
    split_tensors(model, mesh["tp"])
shard = {"mesh": mesh["dp"], "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
for number, layer in enumerate(model.layers):
    if run.recompute == "selective op":
        layer = checkpoint_wrapper(layer, context_fn=every_other_product, preserve_rng_state=False)
    elif run.recompute == "full" or (run.recompute == "selective layer" and number % 2):
        layer = checkpoint_wrapper(layer, preserve_rng_state=False)
    model.layers[number] = layer = torch.compile(layer, fullgraph=True) if run.compile else layer
    fully_shard(layer, **shard, reshard_after_forward=number < run.layers - 1)
fully_shard(model, **shard)
model.to_empty(device="cuda")

optimizer = torch.optim.AdamW(model.parameters(), fused=run.fused_optimizer, foreach=not run.fused_optimizer)
loss_of = torch.compile(loss_of) if run.compile and run.compiled_loss else loss_of
turns = torch.ones(run.seq_len, run.head_dim // 2, dtype=torch.complex64, device="cuda")
for _ in range(4):
    tokens, labels = (torch.randint(run.vocab, (run.local_batch, run.seq_len)).cuda() for _ in range(2))
    optimizer.zero_grad()
    with parallel.loss_parallel() if run.tp > 1 else torch.enable_grad():
        loss_of(model(tokens, turns), labels).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
    optimizer.step()
    if run.precision == "tensorwise":
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
dist.destroy_process_group()
