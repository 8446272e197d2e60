"""Megatron-Core's GPT, with tensor parallel 2, its distributed optimizer and its own schedule."""

import os

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.distributed.init_process_group("nccl")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
tensor_parallel.model_parallel_cuda_manual_seed(0)
precision = {"bf16": True, "params_dtype": torch.bfloat16}
config = TransformerConfig(
    num_layers=4,
    hidden_size=1024,
    num_attention_heads=16,
    tensor_model_parallel_size=2,
    finalize_model_grads_func=finalize_model_grads,
    **precision,
)
model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=32000, max_sequence_length=1024).cuda()
sharding = DistributedDataParallelConfig(use_distributed_optimizer=True, overlap_grad_reduce=True)
model = DistributedDataParallel(config, sharding, Float16Module(config, model))
config.no_sync_func = model.no_sync
optimizer = get_megatron_optimizer(
    OptimizerConfig(lr=1e-4, use_distributed_optimizer=True, **precision), [model]
)
positions = torch.arange(1024, device="cuda").expand(2, -1)
future = torch.ones(1, 1, 1024, 1024, dtype=torch.bool, device="cuda").triu(1)


def forward(batches, model):
    tokens = torch.randint(0, 32000, (2, 1024), device="cuda")
    return model(tokens, positions, future, labels=tokens), lambda losses: (losses.mean(), {})


for _ in range(5):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=2,
        seq_length=1024,
        micro_batch_size=2,
    )
    optimizer.step()
