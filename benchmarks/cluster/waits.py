"""The public 8-rank Megatron trace, simulated from its compute times and each collective's least time.

TORCHTWIN_DATA=... python -m benchmarks.cluster.waits
"""

import os
from pathlib import Path

from torchtwin.estimator import Job, Machine, gpu_of, recorded
from torchtwin.formats.inputs import read_inputs
from torchtwin.hardware.cluster_files import load_cluster

if __name__ == "__main__":
    twin = read_inputs(Path(os.environ["TORCHTWIN_DATA"], "traces/public/astra-sim/megatron-tp8"))
    cluster = load_cluster("dgx-a100")
    job = Job(twin, Machine(cluster, gpu_of(cluster, None)))
    recreated = job.recreate()
    print("rank   step: recorded  simulated   error   in collectives: recorded  simulated   error")
    for cohort, (rank, priced, run) in enumerate(zip(job.ranks, job.steps, recreated.timelines, strict=True)):
        step, activity = priced.step, recreated.activity(cohort)
        pairs = [
            (recorded.span_us(step), run.ended_us - run.began_us),
            (recorded.communication_us(step).sum(), (activity.closed_us - activity.reached_us).sum()),
        ]
        print(
            f"{rank:4}",
            *(
                f"{real / 1e3:14.1f} ms {ours / 1e3:7.1f} ms {ours / real - 1:+7.2%}      "
                for real, ours in pairs
            ),
        )
    alone = sum(traffic.times_us().sum() for traffic in recreated.traffic) / 1000
    modelled = sum(traffic.times_us().sum() for traffic in job.simulate().traffic) / 1000
    print(
        f"The collectives' least times add up to {alone:.1f} ms. The preset dgx-a100 gives {modelled:.1f} ms."
    )
