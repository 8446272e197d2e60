"""Replaying one rank in this process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from msgspec.structs import replace

from torchtwin.errors import Notice, TorchtwinError, first_line
from torchtwin.replayer.machine import choose_device, load_custom_operators, settings_for, slow_types
from torchtwin.replayer.measurement import measure
from torchtwin.replayer.microbenchmarks import time_each_call
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.replica import Replica
from torchtwin.replayer.runtime.pages import steady_allocator
from torchtwin.replayer.runtime.switches import switched
from torchtwin.results import ReplayResult
from torchtwin.twin import Environment, Step, main_device


@contextmanager
def prepared(
    step: Step, environment: Environment, options: ReplayOptions, *, communicate: bool = False
) -> Iterator[Replica]:
    """A replica, under the recorded global settings. The caller's own come back afterwards."""
    program = step.program
    if not any(call.input_tensors or call.output_tensors or call.collective for call in program.calls):
        lack = "shapes" if len(program) else "operators"
        raise TorchtwinError(
            f"the input has no {lack}, so there is nothing to replay. Profile with the CPU activity and "
            "record_shapes=True, add the execution trace, or use `torchtwin capture`."
        )
    recorded = main_device(program)
    device = choose_device(options.device, recorded)
    load_custom_operators(options.imports)
    swaps = {} if options.torch_only or recorded == "cpu" else slow_types(program, device, options.dtypes)
    options = replace(options, dtypes=options.dtypes | swaps)
    with (
        switched(settings_for(environment, options.threads)) as refused,
        steady_allocator(),
        torch.cuda.device(device) if device != "cpu" else nullcontext(),
        torch.random.fork_rng([] if device == "cpu" else [torch.cuda.current_device()]),
    ):
        replica = Replica(step, environment, options, device, communicate=communicate)
        notes = replica.script.warnings
        notes += [
            Notice(
                "dtype-swapped",
                f"This CPU multiplies {old} many times slower than {new}, so {new} ran in its place. "
                f"--dtype {old}={old} keeps it.",
            )
            for old, new in swaps.items()
        ]
        if refused:
            notes.append(
                Notice(
                    "settings-refused", f"These recorded settings could not be applied: {', '.join(refused)}."
                )
            )
        if recorded.partition(":")[0] != device.partition(":")[0]:
            notes.append(
                Notice(
                    "other-device",
                    f"Recorded on {recorded} and replayed on {device}, so the two times differ in kind.",
                )
            )
        elif not options.threads and (environment.threads or 0) > torch.get_num_threads():
            notes.append(
                Notice(
                    "other-threads",
                    f"Recorded on {environment.threads} threads, which is more than this machine has.",
                )
            )
        try:
            yield replica
        except (RuntimeError, IndexError, ValueError) as error:
            if communicate or not (function := replica.function_that_raised(error)):
                raise
            raise TorchtwinError(
                f"the replay failed in {function}, after a rehearsal that went well: {first_line(error)} "
                "Leave the operator out with --without, or replay a part with --only, --ops or --phase."
            ) from error


def replay_step(
    step: Step, environment: Environment, options: ReplayOptions, connect: Callable[[str], Any] | None = None
) -> ReplayResult:
    """`connect` gives the network for a device. Without it, collectives are left out."""
    with prepared(step, environment, options, communicate=connect is not None) as replica:
        result = measure(replica, options.iterations, connect and connect(replica.device))
        if options.each_op:
            result.each_op = time_each_call(replica)
    if result.skipped:
        left_out = sum(note.count for note in result.skipped)
        result.warnings.append(
            Notice(
                "ops-left-out",
                f"{left_out:,} operators or kernels were left out, and the step time lacks them.",
            )
        )
    return result
