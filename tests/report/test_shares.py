"""What `show` adds up, and how a page copes with a step in which nothing repeats."""

from dataclasses import replace

import pytest

import torchtwin
from benchmarks.pages import unrepeating_twin
from tests.report.twins import twin_file
from torchtwin.cli.main import main
from torchtwin.ops import Call
from torchtwin.reporters.reports.tracks import tracks_of
from torchtwin.results.breakdown import Breakdown
from torchtwin.twin import NONE, Kernel, KernelKind, Kernels, Op, ProgramBuilder, Rank, Step, Twin, file


def saved(path, step, origin="profiler_trace"):
    file.save(Twin((Rank(0, (step,)),), origin), path)
    return path


def test_a_module_inside_itself_counts_once_and_a_label_of_its_name_does_not_hide_it():
    builder, scope = ProgramBuilder(), NONE
    for kind, name in [("label", "A"), ("module", "A"), ("module", "B"), ("module", "A"), ("module", "B")]:
        scope = builder.scope(kind, name, scope)
        builder.add(Op(Call("aten::empty", "", (), ()), scope=scope))
    builder.add(Op(Call("aten::empty", "", (), ()), scope=builder.scope("module", "B")))
    shares = Breakdown(Twin((), "capture"), Step(builder.build())).shares
    assert {each.name: each.count for each in shares["module"]} == {"A": 4, "B": 4}
    assert {each.name: each.count for each in shares["label"]} == {"A": 5}


def test_kernels_that_no_operator_launched_have_their_share(tmp_path, capsys):
    step = file.load(twin_file(tmp_path / "host.twin")).ranks[0].steps[0]
    kernels = [
        Kernel("gemm", KernelKind.COMPUTE, 0, 0, 0, 10_000),
        Kernel("graphed", KernelKind.COMPUTE, NONE, 1, 5_000, 20_000),
        Kernel("graphed", KernelKind.COMPUTE, NONE, 1, 50_000, 10_000),
    ]
    path = saved(tmp_path / "job.twin", replace(step, kernels=Kernels.of(kernels)))
    result = torchtwin.show(path)
    assert [(each.name, each.count, each.time_ms) for each in result.outside_operators] == [
        ("graphed", 2, 27.5)  # for 5 ms it ran beside the GEMM
    ]
    assert result.warnings[0].startswith("79% of the device's time is in work without shapes")
    assert result.device_busy_ms == pytest.approx(35)
    assert main(["show", str(path)]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert "21.4%" in rows["aten::mm"] and "78.6%" in rows["graphed"]


def test_work_without_shapes_is_unknown_and_not_zero(tmp_path, capsys):
    builder = ProgramBuilder()
    builder.add(Op(Call("aten::mm", None, (), (), arguments_known=False)))
    path = saved(tmp_path / "shapeless.twin", Step(builder.build()))
    other = twin_file(tmp_path / "other.twin")
    result = torchtwin.show(path, against=other)
    assert (
        result.flops
        is result.moved_bytes
        is result.by_operator[0].flops
        is result.flops_change_percent
        is None
    )
    assert main(["show", str(path), "--against", str(other), "--html", str(tmp_path / "a.html")]) == 0
    assert " FLOP " not in capsys.readouterr().out


def test_many_streams_share_a_track_and_lose_no_kernel():
    step = unrepeating_twin(2000).ranks[0].steps[0]
    streams = [
        track for track in tracks_of(step, is_predicted=False) if track.title.startswith(("stream", "9"))
    ]
    assert len(streams) == 48 and streams[-1].title == "953 more"
    assert sum(len(track.name) for track in streams) == 2000


@pytest.mark.parametrize(
    ("origin", "cause"), [("capture", "this step was profiled"), ("profiler_trace", "it runs from the start")]
)
def test_a_page_says_why_its_timeline_is_longer_than_the_step(tmp_path, origin, cause):
    step = file.load(twin_file(tmp_path / "host.twin")).ranks[0].steps[0]
    assert "It spans" not in torchtwin.show(tmp_path / "host.twin")._repr_html_()
    page = torchtwin.show(saved(tmp_path / "job.twin", replace(step, step_ms=50), origin))._repr_html_()
    assert f"It spans 100 ms and not the step&amp;#39;s 50.0 ms, as {cause}" in page


def test_a_name_cannot_forge_a_row_or_bury_the_rest(tmp_path, capsys):
    ops = [("aten::mm", "Net.a\nwarning: forged", 1), ("aten::mm", "Net." + "x" * 50_000, 1)]
    assert main(["show", str(twin_file(tmp_path / "a.twin", ops)), "--html", str(tmp_path / "a.html")]) == 0
    printed = capsys.readouterr().out
    assert "\nwarning" not in printed and len(printed) < 10_000
    assert "x" * 1000 not in (tmp_path / "a.html").read_text()


def test_layers_that_differ_only_in_number_share_a_row(tmp_path, capsys):
    parts = [("aten::mm", "attn", 2), ("aten::add", "mlp", 1)]
    ops = [(name, f"Net_0.h.{n}.{part}", ms) for n in range(10) for name, part, ms in parts]
    ops += [("aten::mm", "Net_0.head.0", 4), ("aten::add", "Net_0.head.1", 3)]
    assert main(["show", str(twin_file(tmp_path / "job.twin", ops))]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line.strip()}
    assert rows["Net_0.h.*.attn"][1:5] == ["(×10)", "10", "20.0", "ms"]
    assert {"Net_0.head.0", "Net_0.head.1"} <= rows.keys()
