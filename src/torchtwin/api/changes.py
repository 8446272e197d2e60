"""What differs between two twins."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import asdict

from torchtwin.api.summary import summary_fields
from torchtwin.errors import Notice, TorchtwinError
from torchtwin.results import ChangeResult, ShowResult
from torchtwin.results.show import Change, Share
from torchtwin.twin import Twin

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}


def changes_between(
    twin: Twin, other: Twin, rank: int | None, max_slowdown: float | None, max_memory_growth: float | None
) -> ChangeResult:
    now = ShowResult(**summary_fields(twin, rank))
    then = ShowResult(
        **summary_fields(other, next((r.rank for r in other.ranks if r.rank == now.rank), None))
    )
    step = _percent(now.step_ms, then.step_ms)
    memory = _percent(now.peak_memory_bytes, then.peak_memory_bytes)
    # A limit that nothing can be held to would pass every run.
    if max_slowdown is not None and step is None:
        raise TorchtwinError(
            f"--max-slowdown cannot be checked: {_lacking(now.step_ms)} has no step time. Capture it for real, "
            "or add its profiler trace."
        )
    if max_memory_growth is not None and memory is None:
        raise TorchtwinError(
            f"--max-memory-growth cannot be checked: {_lacking(now.peak_memory_bytes)} has no tensor sizes. "
            "Capture it, or profile with record_shapes=True."
        )
    own = [note.about("In the input it is set against") for note in then.warnings if note not in now.warnings]
    on_device = [
        bool(len(each.rank(shown.rank).typical_step.kernels)) for each, shown in ((twin, now), (other, then))
    ]
    now.warnings = [*now.warnings, *own, *_caveats(now, then, on_device)]
    return ChangeResult(
        **asdict(now),
        against=then,
        step_change_percent=step,
        memory_change_percent=memory,
        flops_change_percent=_percent(now.flops, then.flops),
        phase_changes=_changes(now.by_phase, then.by_phase, {}),
        operator_changes=_changes(now.by_operator, then.by_operator, {}),
        module_changes=_changes(now.by_module, then.by_module, _renamed(now.by_module, then.by_module)),
        label_changes=_changes(now.by_label, then.by_label, {}),
        max_slowdown_percent=max_slowdown,
        max_memory_growth_percent=max_memory_growth,
    )


def _percent(value: float | None, reference: float | None) -> float | None:
    return (value / reference - 1) * 100 if value and reference else None


def _lacking(first: float | None) -> str:
    return "the input after --against" if first else "the first input"


def _caveats(now: ShowResult, then: ShowResult, on_device: list[bool]) -> Iterator[Notice]:
    if now.rank != then.rank:
        yield Notice(
            "other-rank",
            f"Rank {now.rank} is set against rank {then.rank}: the other input has no rank {now.rank}.",
        )
    if not now.step_ms or not then.step_ms:
        return
    if (now.origin == "capture") != (then.origin == "capture"):
        yield Notice(
            "unlike-timings",
            "One step time is a capture's and the other a trace's, which includes the profiler's overhead.",
        )
    if on_device[0] != on_device[1]:
        yield Notice(
            "unlike-timings", "Operator times are of kernels in one input, and of the host in the other."
        )
    elif not on_device[0] and now.threads and then.threads and now.threads != then.threads:
        yield Notice(
            "other-threads",
            f"The inputs ran on different numbers of threads: {now.threads} against {then.threads}.",
        )


def _changes(now: list[Share], then: list[Share], renamed: dict[str, str]) -> list[Change]:
    sides = {each.name: each for each in now}, {renamed.get(each.name, each.name): each for each in then}
    absent = _nothing(now), _nothing(then)
    changes = []
    for name in sides[0] | sides[1]:
        a, b = sides[0].get(name, absent[0]), sides[1].get(name, absent[1])
        changes.append(
            Change(
                name, a.count, b.count, a.time_ms, b.time_ms, a.flops, b.flops, a.moved_bytes, b.moved_bytes
            )
        )
    return sorted(changes, key=_size, reverse=True)


def _nothing(side: list[Share]) -> Share:
    """What a side has of a name that it lacks: zero of what it knows."""
    like = side[0] if side else Share("", 0, 0.0, 0, 0)
    return Share("", 0, like.time_ms and 0.0, like.flops and 0, like.moved_bytes and 0)


def _size(change: Change) -> tuple[float, ...]:
    return (*map(abs, change.growth), abs(change.count - change.against_count))


def _renamed(now: list[Share], then: list[Share]) -> dict[str, str]:
    """Wrapping a model, or renaming its class, changes the paths of its modules and not which they are."""
    names, others = {each.name for each in now}, {each.name for each in then}
    new, old = _by_inner_path(names - others), _by_inner_path(others - names)
    return {name: new[path] for path, name in old.items() if path in new}


def _by_inner_path(names: set[str]) -> dict[tuple[str, ...], str]:
    """A wrapper gives way to what it wraps. A path that several modules still share says nothing."""
    paths = {name: tuple(part for part in name.split(".")[1:] if part not in _WRAPPERS) for name in names}
    wrappers = {name.rpartition(".")[0] for name in names if name.rpartition(".")[2] in _WRAPPERS}
    roots = {name.partition(".")[0] for name in names if "." in name}
    kept = {
        name: path for name, path in paths.items() if name not in wrappers and name.partition(".")[0] in roots
    }
    uses = Counter(kept.values())
    return {path: name for name, path in kept.items() if uses[path] == 1}
