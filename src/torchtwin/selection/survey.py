"""Profiling many inputs side by side. Each profile is kept on disk, so a stopped run goes on where it was."""

import hashlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from torchtwin import progress
from torchtwin.errors import TorchtwinError
from torchtwin.files import atomic_file
from torchtwin.formats.inputs import read_inputs
from torchtwin.formats.pairing import Input
from torchtwin.selection.profiles import Profile, profile

Outcome = Profile | str
"""Or else why it cannot be read."""


@dataclass
class Survey:
    profiles: list[tuple[Input, Profile]] = field(default_factory=list)
    problems: dict[Path, str] = field(default_factory=dict)
    resumed: int = 0
    """Inputs whose profile an earlier run had kept."""
    kept: bool = True


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "torchtwin", "fleet")


def survey(inputs: list[Input], cache: Path, workers: int) -> Survey:
    result = Survey()
    while inputs:
        outcomes: dict[int, Outcome] = {}
        for index, entry in enumerate(inputs):
            with suppress(OSError, msgspec.DecodeError):
                outcomes[index] = msgspec.msgpack.decode(_cached(entry, cache).read_bytes(), type=Profile)
        result.resumed += len(outcomes)
        todo = {index: entry for index, entry in enumerate(inputs) if index not in outcomes}
        for index, outcome in _profiled(todo, workers):
            outcomes[index] = outcome
            progress.report("reading the fleet", len(outcomes), len(inputs))
            if isinstance(outcome, Profile):
                result.kept &= _keep(outcome, inputs[index], cache)
        inputs = _sort_out(inputs, outcomes, result)
    result.profiles.sort(key=lambda pair: pair[0].file.path)
    return result


def _sort_out(inputs: list[Input], outcomes: dict[int, Outcome], result: Survey) -> list[Input]:
    """Returns the halves of each pair that failed, since one of them may be sound."""
    halves = []
    for index, entry in enumerate(inputs):
        outcome = outcomes[index]
        if isinstance(outcome, Profile):
            result.profiles.append((entry, outcome))
        elif entry.partner is None:
            result.problems[entry.file.path] = outcome
        else:
            halves += entry.apart()
    return halves


def _cached(entry: Input, cache: Path) -> Path:
    facts = [
        (str(file.path.resolve()), (stat := file.path.stat()).st_size, stat.st_mtime_ns)
        for file in entry.files
    ]
    return cache / hashlib.sha256(ascii((entry.file.salvage, facts)).encode()).hexdigest()[:32]


def _keep(outcome: Profile, entry: Input, cache: Path) -> bool:
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with atomic_file(_cached(entry, cache), force=True) as stream:
            stream.write(msgspec.msgpack.encode(outcome))
    except (OSError, TorchtwinError):
        return False
    return True


def _profiled(todo: dict[int, Input], workers: int) -> Iterator[tuple[int, Outcome]]:
    while todo:
        for index, outcome in _in_pool(todo, workers):
            del todo[index]
            yield index, outcome
        # A worker died, as when memory runs out. Each input that may have been its own is tried alone.
        for index in list(todo)[: 2 * workers + 1]:
            entry = todo.pop(index)
            died = f"the process that read {entry.file} was killed. It may need more memory than there is."
            yield index, dict(_in_pool({index: entry}, 1)).get(index, died)


def _in_pool(todo: dict[int, Input], workers: int) -> Iterator[tuple[int, Outcome]]:
    # Forked, so that a script which calls `fleet` is not run again in each worker.
    pool = ProcessPoolExecutor(min(workers, len(todo)), multiprocessing.get_context("fork"), _become_worker)
    others = set(multiprocessing.active_children())
    try:
        with suppress(BrokenProcessPool):
            futures = {
                pool.submit(_profile_files, [file.path for file in entry.files], entry.file.salvage): index
                for index, entry in todo.items()
            }
            for future in as_completed(futures):
                yield futures[future], future.result()
    except BaseException:
        for worker in set(multiprocessing.active_children()) - others:
            worker.kill()
        raise
    finally:
        pool.shutdown(cancel_futures=True)


def _become_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _profile_files(paths: list[Path], salvage: bool) -> Outcome:
    try:
        with progress.listening(None):
            return profile(read_inputs(paths, salvage=salvage))
    except TorchtwinError as error:
        return str(error)
    except Exception as error:  # one strange file must not cost the others
        return f"cannot read {paths[0]}: {type(error).__name__}: {error}."
