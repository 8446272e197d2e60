"""Train the reference transformer on made-up text, under torchrun or in one process."""

import os
import sys
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from dataclasses import fields
from functools import partial
from typing import Any

from torchtwin.errors import TorchtwinError
from torchtwin.files.units import parse_count, parse_number
from torchtwin.strategies.config import ModelConfig, read_config
from torchtwin.strategies.layout import CHOICES, Layout, check_layout, dtype_name


def main(arguments: Sequence[str]) -> int:
    try:
        _train(*parse(arguments, int(os.environ.get("WORLD_SIZE", "1"))))
    except TorchtwinError as error:
        if os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


def parse(arguments: Sequence[str], world_size: int) -> tuple[ModelConfig, Layout, Namespace]:
    options = _parser().parse_args(arguments)
    config = read_config(options.config)
    layout = _layout(options, config, world_size)
    check_layout(config, layout, world_size)
    return config, layout, options


def _parser() -> ArgumentParser:
    parser = ArgumentParser(prog="python -m torchtwin.strategies", description=__doc__, allow_abbrev=False)
    parser.add_argument("config", metavar="CONFIG.json", help="a Hugging Face model config")
    counts = {
        "--tp": "tensor-parallel ranks (default: 1)",
        "--pp": "pipeline stages (default: 1)",
        "--dp": "data-parallel ranks (default: all that are left)",
        "--batch": "the global batch (default: 8 for each data-parallel rank)",
        "--micro-batch": "samples in one pass (default: all of a rank's, or 1 in a pipeline)",
        "--seq": "tokens in a sample (default: the model's longest)",
        "--interleave": "chunks of layers on each stage (default: 1)",
    }
    for flag, meaning in counts.items():
        parser.add_argument(flag, type=_option(parse_count), metavar="N", help=meaning)
    for name, choices in CHOICES.items():
        spelling = dtype_name if name == "dtype" else str.lower
        parser.add_argument(
            f"--{name}", type=spelling, choices=choices, help=f"default: {getattr(Layout, name)}"
        )
    parser.add_argument("--sequence-parallel", action="store_true", help="split norms and dropout too")
    parser.add_argument("--steps", type=_option(parse_count), default=20, metavar="N", help="default: 20")
    parser.add_argument(
        "--log-every",
        type=_option(partial(parse_count, least=0)),
        default=10,
        metavar="N",
        help="0: never (default: 10)",
    )
    parser.add_argument(
        "--learning-rate", type=_option(parse_number), default=1e-4, metavar="RATE", help="default: 0.0001"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda where there is one")
    return parser


def _option(parse: Callable[[object], float]) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            return parse(text)
        except TorchtwinError as error:
            raise ArgumentTypeError(str(error)) from None

    return convert


def _layout(options: Namespace, config: ModelConfig, world_size: int) -> Layout:
    values: dict[str, Any] = {field.name: getattr(options, field.name) for field in fields(Layout)}
    values = {name: value for name, value in values.items() if value is not None}
    pp = values.get("pp", 1)
    dp = values.setdefault("dp", max(world_size // (values.get("tp", 1) * pp), 1))
    batch = values.setdefault("batch", 8 * dp)
    values.setdefault("micro_batch", 1 if pp > 1 else max(batch // dp, 1))
    values.setdefault("seq", config.positions)
    return Layout(**values)


def _train(config: ModelConfig, layout: Layout, options: Namespace) -> None:
    import torch
    import torch.distributed as dist

    from torchtwin.replayer.runtime.ranks import leave
    from torchtwin.strategies.trainer import Trainer

    device = torch.device("cpu")
    if options.device != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
        torch.cuda.set_device(device)
    elif options.device == "cuda":
        raise TorchtwinError("--device is cuda, but PyTorch finds no CUDA device. Use --device cpu.")
    if layout.world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    trainer = Trainer(config, layout, device, options.learning_rate)
    logged_at = time.perf_counter()
    for step in range(1, options.steps + 1):
        progress = trainer.step()
        if options.log_every > 0 and step % options.log_every == 0:
            loss, norm = trainer.whole_loss(progress).item(), progress.gradient_norm.item()
            step_ms = (time.perf_counter() - logged_at) / options.log_every * 1e3
            if not dist.is_initialized() or dist.get_rank() == 0:
                print(
                    f"step {step}  loss {loss:.4f}  gradient norm {norm:.4f}  {step_ms:.1f} ms a step",
                    flush=True,
                )
            logged_at = time.perf_counter()
    if dist.is_initialized():
        dist.barrier()
        leave()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
