"""Fake captures beside real ones of the same script, which runs on the CPU with gloo.

Every rank is compared, and collectives must agree in order, kind, size, members and peer.
"""

import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from torchtwin.api.capture import capture
from torchtwin.ops import flops
from torchtwin.twin import file, lifetimes, main_device

SCRIPT = Path(__file__).parent / "scripts/small.py"
CASES = {
    "single": 1,
    "ddp": 2,
    "fsdp+tensor": 4,
    "pipeline+fsdp": 4,
}


class Facts(NamedTuple):
    flops: int
    collectives: list
    peak_bytes: int


def facts_of(rank):
    program = rank.typical_step.program
    collectives = [
        (each.kind, each.message_bytes, rank.groups[each.group].ranks, each.peer)
        for each in (op.call.collective for op in program)
        if each
    ]
    work = sum(flops(op.call) for op in program)
    return Facts(work, collectives, lifetimes(program).peak_bytes(main_device(program)))


def captured(strategy, ranks, *, fake):
    """The facts of each rank."""
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] * (ranks > 1)
    with tempfile.TemporaryDirectory() as folder:
        capture([sys.executable, *launcher, SCRIPT, strategy], Path(folder, "job.twin"), fake=fake)
        return list(map(facts_of, file.load(Path(folder, "job.twin")).ranks))


def main(strategies=CASES):
    print("| Strategy | Ranks | FLOPs | Collectives | Peak memory, worst rank |\n|---|--:|---|---|--:|")
    for strategy in strategies:
        real, fake = (captured(strategy, CASES[strategy], fake=fake) for fake in (False, True))
        pairs = list(zip(real, fake, strict=True))
        work, talk = (
            "equal" if all(a[field] == b[field] for a, b in pairs) else "DIFFERENT" for field in (0, 1)
        )
        memory = max((b.peak_bytes / a.peak_bytes - 1 for a, b in pairs), key=abs)
        print(f"| {strategy} | {len(pairs)} | {work} | {len(real[0].collectives)}, {talk} | {memory:+.2%} |")
