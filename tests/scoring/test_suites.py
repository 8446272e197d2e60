import pytest

from torchtwin.errors import TorchtwinError
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.scoring.cells import Machine, RunPlan
from torchtwin.scoring.suite import read_suite
from torchtwin.strategies.__main__ import parse

SUITE = """baseline = "single"
batch = 8

[strategy.single]
command = "python single.py {batch}"

[strategy.FSDP-2]
command = "python fsdp.py {batch}"
ranks = [2, 16]
"""
LAPTOP, GPU_PAIR = Machine(4, has_gpus=False), Machine(2, has_gpus=True)


@pytest.fixture
def run_plan(tmp_path):
    def of(text, machine=LAPTOP, cluster="dgx-h100", **options):
        (tmp_path / "suite.toml").write_text(text, **options)
        return RunPlan(read_suite(tmp_path / "suite.toml"), machine, cluster and load_cluster(cluster))

    return of


def cells(run_plan):
    return [(cell.strategy.name, cell.ranks, cell.kind, len(cell.runs)) for cell in run_plan.cells]


def test_ranks_beyond_the_machine_are_estimated_against_an_estimated_baseline(run_plan):
    found = run_plan(SUITE)
    assert cells(found) == [
        ("single", 1, "measured", 1),
        ("FSDP-2", 2, "measured", 1),
        ("single", 1, "estimated", 1),
        ("FSDP-2", 16, "estimated", 1),
    ]
    assert all(found.baseline_of(cell).kind == cell.kind for cell in found.cells)


def test_they_are_emulated_if_the_cluster_names_no_gpu_and_impossible_with_no_cluster(run_plan, tmp_path):
    (tmp_path / "links.toml").write_text(
        'gpus_per_node = 1\n[inter_node]\nbandwidth = "1 GB/s"\nlatency = "1 us"'
    )
    assert cells(run_plan(SUITE, cluster=tmp_path / "links.toml"))[-1] == ("FSDP-2", 16, "emulated", 1)
    assert cells(run_plan(SUITE, GPU_PAIR, cluster=None))[-1] == ("FSDP-2", 16, "measured", 0)


def test_weak_scaling_grows_the_batch_and_is_checked_against_a_baseline_with_that_batch(run_plan):
    found = run_plan('scaling = ["strong", "weak"]\n' + SUITE)
    pairs = [
        tuple((run.words[-1], run.timed) for run in check)
        for check in found.checks[found.suite.strategies[1]]
    ]
    assert pairs == [(("8", True), ("8", True)), (("16", False), ("16", True))]
    assert [cell.batch for cell in found.cells if cell.ranks == 16] == [8, 128]
    assert not run_plan('scaling = "weak"\n' + SUITE.replace(" {batch}", "")).checks.popitem()[1]


def test_a_suite_reads_the_same_however_it_was_typed(run_plan):
    typed = SUITE.replace("ranks = [2, 16]", 'Ranks = "16, 2"').replace('"single"', "\u201c Single\u201d")
    assert cells(run_plan(typed, encoding="utf-16", newline="\r\n")) == cells(run_plan(SUITE))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"single"', '"singel"', "line 1: there is no strategy named singel. Did you mean single"),
        ("ranks =", "rank =", "line 9: unknown key rank"),
        ("[2, 16]", "[2, 0]", "line 9: ranks = 0 is not a whole number"),
        ("batch = 8", "", "uses {batch}, which is not set"),
        ("batch = 8", "weights = { sped = 1 }", "sped is not a measure"),
        ("batch = 8", "weights = { memory = -1 }", "-1 is negative"),
        ("ranks = [2, 16]", 'ranks = [2, 16]\narguments_at.6 = "-x"', "never runs at 6 ranks"),
        ("[2, 16]", '"2, 1,024"', "comma within a number"),
        ("fsdp.py", "fsdp.py \u2013batch", "typographic dash"),
        ("batch = 8", "tolerance = 5", 'Write 0.01 or "1%"'),
        ("python fsdp.py", "cd a && python fsdp.py", "uses &&, but no shell runs it"),
        ('"python fsdp.py {batch}"', '""', "names no program"),
        ('command = "python fsdp.py {batch}"', "", "command is missing"),
    ],
)
def test_mistakes_are_explained(run_plan, old, new, message):
    with pytest.raises(TorchtwinError, match=message):
        run_plan(SUITE.replace(old, new))


def test_every_run_of_the_ready_suite_divides(monkeypatch):
    suite = read_suite("reference")
    monkeypatch.chdir(suite.path.parent)
    found = RunPlan(suite, LAPTOP, load_cluster(suite.cluster))
    for run in found.runs():
        assert parse(run.words[3:], run.ranks)[1].world_size == run.ranks
    assert len(suite.strategies) == 6
    assert all(found.checks[strategy] for strategy in suite.strategies[1:])
