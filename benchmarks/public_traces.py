"""Replay public GPU traces on this CPU, and print how much of each runs. Needs TORCHTWIN_DATA.

python -m benchmarks.public_traces [NAME...]
"""

import os
import sys
from pathlib import Path

import torchtwin

TRACES = {
    "linear": ["param/linear_et.json.gz", "param/linear_kineto.json.gz"],
    "resnet": ["param/data/resnet_et.json.gz", "param/resnet_kineto.json.gz"],
    "dlrm": ["param/dlrm_pytorch_et/dlrm_eg_0.json.gz", "param/dlrm_kineto/worker0_*"],
    "bert": ["tracelens/h100/gaunernst_bert*"],
    "qwen": ["tracelens/h100/Qwen*"],
}


def main():
    public = Path(os.environ["TORCHTWIN_DATA"], "traces", "public")
    print("| Trace | Compute operators | Compute time | With communication |\n|---|--:|--:|--:|")
    for name in sys.argv[1:] or TRACES:
        result = torchtwin.replay([next(public.glob(pattern)) for pattern in TRACES[name]], iterations=1)
        collectives = sum(note.count for note in result.skipped if note.op.startswith("c10d::"))
        operators = f"{result.ops_replayed:,} of {result.ops_total - collectives:,}"
        print(
            f"| {name} | {operators} | {result.compute_time_coverage:.1%} | {result.time_coverage:.1%} |",
            flush=True,
        )
        for note in result.skipped:
            print(f"{name}: left out {note.count} × {note.op}: {note.reason}", file=sys.stderr)


if __name__ == "__main__":
    main()
