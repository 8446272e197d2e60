"""Each command that writes, on a disk that fills up and with its own input for an output."""

import resource
import shutil
from pathlib import Path

import pytest

import torchtwin
from tests.twin.samples import FIXTURES
from torchtwin.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"
WRITERS = {
    "convert job.twin -o": "out.twin",
    "convert job.twin --to perfetto -o": "out.pftrace",
    "convert job.twin --to chakra -o": "out",
    "convert job.twin --to chakra --rank 0 -o": "out.et",
    "convert job.twin --anonymize -o": "ranks.et",
    "report job.twin -o": "out.html",
    "show job.twin --html": "out.html",
    "estimate job.twin --cluster dgx-h100 --timeline": "out.pftrace",
    "fleet jobs --pick 1 -o": "suite",
    "calibrate network one_node.log -o": "out.toml",
}
READERS = [
    "convert job.twin -o job.twin",
    "convert jobs -o jobs/job.twin",
    "convert jobs --to chakra -o jobs",
    "report job.twin -o job.twin",
    "show job.twin --html job.twin",
    "estimate job.twin --cluster dgx-h100 --timeline job.twin",
    "fleet jobs -o jobs",
    "calibrate network one_node.log -o one_node.log",
    "capture -o train.py -- python train.py",
    "capture -o train.py -- python -m train",
    "capture -o one_node.log -- python train.py --data=one_node.log",
    "report jobs -o jobs/job.twin",
    "report jobs -o symbolic",
    "report jobs -o hard",
    "show jobs --html jobs/job.twin",
    "show job.twin --against jobs --html jobs/job.twin",
    "show traces --html traces/cpu_et.json.gz",
    "replay jobs --html jobs/job.twin",
    "estimate jobs --cluster dgx-h100 --timeline jobs/job.twin",
    "estimate job.twin --cluster cluster.toml --timeline gpu.toml",
    "estimate job.twin --target ./gpu.toml --html gpu.toml",
    "emulate --world-size 2 --cluster dgx-h100 --peers jobs --html jobs/job.twin -- python train.py",
    "verify --twin jobs --html jobs/job.twin -- python train.py",
    "diagnose code --html code/train.py",
    "diagnose job.twin code --html code/train.py",
    "fleet jobs --html jobs/job.twin",
    "fleet traces --html traces/cut.json",
    "fleet numbered -o numbered/old",
    "convert numbered/old/01-job.twin --to chakra -o linked",
    "calibrate network one_node.log --target gpu.toml -o gpu.toml",
    "compare suite.toml -o data.csv",
    "compare suite.toml --html train.py",
]


@pytest.fixture
def here(tmp_path, monkeypatch):
    (tmp_path / "jobs").mkdir()
    for name in ("job.twin", "jobs/job.twin"):
        shutil.copy(FIXTURES / "v1-ranks.twin", tmp_path / name)
    for name in ("one_node.log", "train.py"):
        shutil.copy(EXAMPLES / name, tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


def held(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("line", WRITERS)
def test_a_full_disk_keeps_the_old_output_and_leaves_no_litter(cli, here, line):
    arguments = [*line.split(), WRITERS[line], "--force"]
    assert main(arguments) == 0
    before = held(here)
    message = cli.error(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)))
    assert f"cannot write {WRITERS[line]}: " in message and "Free some space" in " ".join(message.split())
    assert held(here) == before


@pytest.fixture
def inputs(here):
    """Inputs that a command line reaches without naming them."""
    for name in ("code", "numbered/old", "linked"):
        Path(name).mkdir(parents=True)
    shutil.copy("train.py", "code")
    shutil.copy("job.twin", "numbered/old/01-job.twin")
    shutil.copytree(FIXTURES / "traces", "traces")
    Path("traces/cut.json").write_text("{")
    Path("symbolic").symlink_to("jobs/job.twin")
    Path("hard").hardlink_to("jobs/job.twin")
    Path("linked/chakra.0.et").hardlink_to("numbered/old/01-job.twin")
    Path("gpu.toml").write_text('base = "h100-sxm"')
    links = 'gpus_per_node = 8\n[intra_node]\nbandwidth = "300 GB/s"\nlatency = "5 us"'
    Path("cluster.toml").write_text(f'target = "gpu.toml"\n{links}')
    Path("data.csv").write_text("1,2\n")
    Path("suite.toml").write_text('baseline = "a"\nstrategy.a.command = "python train.py --data=data.csv"')
    return here


@pytest.mark.parametrize("line", READERS)
def test_an_input_is_never_the_output(inputs, line, capsys, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    before, (own, *command) = held(inputs), line.partition(" -- ")
    assert main(f"{own} --force{''.join(command)}".split()) == 2
    assert held(inputs) == before
    printed = capsys.readouterr()
    assert "also uses" in printed.err and not printed.out


def test_a_folder_that_makes_way_for_a_benchmark_may_hold_no_input(here):
    Path("out/twin_runtime").mkdir(parents=True)
    shutil.copy(FIXTURES / "v1-single.twin", "out/twin_runtime/job.twin")
    before = held(here)
    with pytest.raises(torchtwin.TorchtwinError, match=r"also uses .*twin_runtime/job\.twin"):
        torchtwin.generate("out/twin_runtime/job.twin", "out", ops="aten::gelu", force=True)
    assert held(here) == before


def test_a_result_remembers_its_inputs_and_the_next_call_does_not(here, monkeypatch):
    result, before = torchtwin.show("jobs"), held(here)
    monkeypatch.chdir("jobs")
    with pytest.raises(torchtwin.TorchtwinError, match="also uses"):
        result.save_html("job.twin", force=True)
    with pytest.raises(torchtwin.TorchtwinError, match="also uses"):
        torchtwin.report(".", "job.twin", force=True)
    assert held(here) == before
    assert torchtwin.convert(FIXTURES / "v1-single.twin", "job.twin", force=True).ranks == 1


@pytest.mark.parametrize(
    "line",
    [
        "report jobs -o jobs/page.html",
        "estimate jobs --cluster dgx-h100 --timeline jobs/step.pftrace",
        "fleet jobs -o jobs/suite --html jobs/page.html",
    ],
)
def test_an_earlier_output_among_the_inputs_is_replaced(here, line):
    assert [main([*line.split(), "--force"]) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("output", ["out", "out.et"])
def test_no_rank_of_an_earlier_job_is_left_among_chakra_files(here, output):
    torchtwin.convert(FIXTURES / "v1-every-field.twin", output, to="chakra")
    with pytest.raises(torchtwin.TorchtwinError, match="--force"):
        torchtwin.convert("job.twin", output, to="chakra")
    written = torchtwin.convert("job.twin", output, to="chakra", force=True).files
    assert [path.name[-5:] for path in sorted(here.rglob("*.et"))] == [".0.et", ".1.et"]
    with pytest.raises(torchtwin.TorchtwinError, match="also uses"):
        torchtwin.convert(written[:2], output, to="chakra", force=True)


def test_inputs_that_can_be_walked_only_once_are_both_spared_and_read(here):
    assert torchtwin.convert(here.glob("*.twin"), "copy").ranks == 2
