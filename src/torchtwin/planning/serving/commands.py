"""The command that starts one replica, in each engine's own flags."""

import os
import shlex
from pathlib import Path

from torchtwin.planning.recipes.spelling import if_several, spelled
from torchtwin.planning.serving.candidates import Answer
from torchtwin.planning.serving.layout import Layout

_LENGTH_STEP = 1024


def command_for(answer: Answer) -> str:
    question, replica = answer.candidate.question, answer.candidate.replica
    layout, machine, memory = replica.layout, replica.machine, replica.memory
    nodes, capacity = -(-layout.gpus // machine.cluster.gpus_per_node), machine.gpu.spec.memory_bytes
    model, limits = _checkpoint(question.source), (answer.max_batch, _longest(answer))
    quantizes = "fp8" if layout.dtype == "fp8" and not question.model.quantization else None
    if layout.engine.name == "vllm":
        where = _nodes(nodes, "--master-addr $MASTER_ADDR $([ $NODE_RANK = 0 ] || echo --headless)")
        return f"vllm serve {model} {_vllm(layout, *limits, quantizes)}{where}"
    if layout.engine.name == "sglang":
        flags = _sglang(layout, *limits, quantizes, (memory.weights + memory.cache) / capacity)
        where = _nodes(nodes, "--dist-init-addr $MASTER_ADDR:29500")
        return f"python -m sglang.launch_server --model-path {model} {flags}{where}"
    flags = _trtllm(layout, *limits, memory.cache / (capacity - memory.weights - memory.working))
    launcher = f"srun --nodes {nodes} --ntasks {layout.gpus} --mpi pmix trtllm-llmapi-launch " * (nodes > 1)
    return f"{launcher}trtllm-serve {model} {flags}"


def _longest(answer: Answer) -> int:
    """An engine does not start unless its cache holds one request of the length that it is to accept."""
    question, memory = answer.candidate.question, answer.candidate.replica.memory
    lengths, longest = question.lengths, question.lengths.longest
    if not question.arrivals:
        longest = max(
            longest, round(lengths.prompt + lengths.output + 4 * (lengths.prompt_sd + lengths.output_sd))
        )
    longest = -(-longest // _LENGTH_STEP) * _LENGTH_STEP
    return longest if memory.of(longest) <= memory.cache else lengths.longest


def _checkpoint(source: str) -> str:
    """A config alone does not say where the weights are."""
    path = Path(source)
    if os.path.isfile(source):  # noqa: PTH113 (this never raises)
        if path.name != "config.json":
            return '"$MODEL"'
        source = str(path.parent)
    source = source.removeprefix("https://huggingface.co/")
    return shlex.quote(f"./{source}" if source.startswith("-") else source)


def _nodes(nodes: int, address: str) -> str:
    return f" --nnodes {nodes} --node-rank $NODE_RANK {address}" * (nodes > 1)


def _vllm(layout: Layout, max_batch: int, longest: int, quantizes: str | None) -> str:
    return spelled(
        {
            "--tensor-parallel-size": layout.tp,
            "--pipeline-parallel-size": if_several(layout.pp),
            "--data-parallel-size": if_several(layout.dp),
            "--enable-expert-parallel": layout.ep > 1,
            "--max-num-seqs": max_batch,
            "--max-num-batched-tokens": max(layout.max_tokens, max_batch),
            "--max-model-len": longest,
            "--gpu-memory-utilization": layout.memory_share,
            "--dtype": layout.dtype == "float16" and "float16",
            "--quantization": quantizes,
            "--kv-cache-dtype": layout.kv_dtype == "fp8" and "fp8",
            "--enforce-eager": not layout.cuda_graphs,
        }
    )


def _sglang(layout: Layout, max_batch: int, longest: int, quantizes: str | None, static_share: float) -> str:
    """Its tensor-parallel size and its limits are those of all the ranks that step together."""
    return spelled(
        {
            "--tp-size": layout.tp * layout.dp,
            "--pp-size": if_several(layout.pp),
            "--attn-dp-size": if_several(layout.dp),
            "--ep-size": if_several(layout.ep),
            "--max-running-requests": max_batch * layout.dp,
            "--chunked-prefill-size": layout.max_tokens * layout.dp,
            "--context-length": longest,
            "--mem-fraction-static": f"{static_share:.3f}",
            "--dtype": layout.dtype == "float16" and "float16",
            "--quantization": quantizes,
            "--kv-cache-dtype": layout.kv_dtype == "fp8" and "fp8_e4m3",
            "--disable-cuda-graph": not layout.cuda_graphs,
        }
    )


def _trtllm(layout: Layout, max_batch: int, longest: int, free_share: float) -> str:
    settings = {
        "attention_dp_config.enable_balance=true": layout.dp > 1,
        "cuda_graph_config=null": not layout.cuda_graphs,
    }
    flags = spelled(
        {
            "--tp_size": layout.tp * layout.dp,
            "--pp_size": if_several(layout.pp),
            "--ep_size": if_several(layout.ep),
            "--enable_attention_dp": layout.dp > 1,
            "--max_batch_size": max_batch,
            "--max_num_tokens": layout.max_tokens,
            "--max_seq_len": longest,
            "--enable_chunked_prefill": True,
            "--free_gpu_memory_fraction": f"{free_share:.3f}",
            "--kv_cache_dtype": layout.kv_dtype == "fp8" and "fp8",
        }
    )
    return " ".join([flags, *(f"--set {setting}" for setting, applies in settings.items() if applies)])
