"""A process that replays one rank for the torchtwin that started it."""

import os
import signal
import time
import traceback

from torchtwin import progress
from torchtwin.agent.link import Link, link_of_this_job
from torchtwin.errors import TorchtwinError
from torchtwin.replayer import crashes
from torchtwin.replayer.isolation import Progress, WorkerSettings
from torchtwin.replayer.memory import hold_to_free_memory
from torchtwin.torch_private.failures import is_out_of_memory
from torchtwin.twin import file

_PROGRESS_EVERY_S = 0.25


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a Ctrl-C is the parent's to report
    link = link_of_this_job()
    crashes.leave_trail_in(link.folder)
    try:
        link.send_last("result", _work(link))
    except TorchtwinError as error:
        link.send_last("failed", str(error))
    except Exception as error:
        if is_out_of_memory(error):
            link.send_last(
                "failed", "the replay ran out of memory. Replay a part with --only, --ops or --phase."
            )
        link.send_last("bug", traceback.format_exc())


def _work(link: Link) -> object:
    try:
        import torch
    except Exception as error:  # a broken installation raises any kind
        raise TorchtwinError(f"cannot import torch ({error}). `torchtwin doctor` says more.") from error
    from torchtwin.replayer import tasks

    if not torch.cuda.is_available():  # CUDA maps far more than it uses
        hold_to_free_memory()
    settings = link.read("settings", WorkerSettings)
    twin = file.decode(settings.twin, "the twin")
    if settings.task.benchmark:
        tasks.run_benchmark_when_asked(link, twin, settings.task.benchmark)
    if settings.task.kind == "paced":
        tasks.run_when_asked(link, twin, settings.task.options)
    with progress.listening(_forwarder(link)):
        return tasks.perform(twin, settings.task)


def _forwarder(link: Link) -> progress.Listener:
    sent_at, is_first = 0.0, os.environ.get("LOCAL_RANK", "0") == "0"

    def forward(activity: str, done: int | None, total: int | None) -> None:
        nonlocal sent_at
        if is_first and (done is None or time.monotonic() - sent_at > _PROGRESS_EVERY_S):
            link.send("progress", Progress(activity, done, total))
            sent_at = time.monotonic()

    return forward


if __name__ == "__main__":
    main()
