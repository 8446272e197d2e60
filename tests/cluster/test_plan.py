import json
import shlex
from dataclasses import replace

import pytest

from torchtwin.api.plan import plan
from torchtwin.errors import TorchtwinError
from torchtwin.estimator import Machine, gpu_of
from torchtwin.hardware.cluster_files import load_cluster
from torchtwin.planning.pricing import Pricer, shortened
from torchtwin.planning.search import candidates, price, search
from torchtwin.reporters.reports import document_of
from torchtwin.strategies.__main__ import main as train
from torchtwin.strategies.config import read_config
from torchtwin.twin import lifetimes

JOB = {"gpus": 4, "batch": 8, "seq": 1024}
KEYS = {
    "tp",
    "pp",
    "dp",
    "micro_batch",
    "shard",
    "schedule",
    "recompute",
    "step_ms",
    "peak_memory_bytes",
    "energy_j",
    "fits",
}


@pytest.fixture(scope="module")
def everything(config_file, cluster_file):
    cluster, config = load_cluster(cluster_file), read_config(config_file)
    pricer = Pricer(config, Machine(cluster, gpu_of(cluster, None)))
    layouts = list(
        candidates(config, 4, 2, {"batch": 8, "seq": 1024, "sequence_parallel": False, "interleave": 1})
    )
    layouts = [layout for layout in layouts if layout.micro_batch in (1, 4)]
    priced = [price(pricer, layout) for layout in layouts]
    priced += [
        price(pricer, replace(each.layout, recompute="full"))
        for each in priced
        if each.memory.headroom_bytes < 0
    ]
    return pricer, layouts, priced


@pytest.mark.parametrize(("objective", "figure"), [("time", "step_us"), ("energy", "energy_j")])
def test_the_search_finds_what_pricing_everything_does(everything, objective, figure):
    pricer, layouts, priced = everything
    fitting = sorted(
        (each for each in priced if each.memory.headroom_bytes >= 0), key=lambda each: getattr(each, figure)
    )
    found = search(pricer, layouts, objective, top=3, recomputes=True)
    assert found.priced[:3] == fitting[:3]
    assert len(found.priced) < len(fitting) < len(priced)


def test_one_layout_is_priced_even_if_it_does_not_fit(config_file, cluster_file):
    result = plan(config_file, cluster_file, **JOB, tp=1, pp=1, dp=4, micro_batch=2)
    (layout,) = result.layouts
    assert (layout.fits, layout.shard, layout.schedule, layout.recompute) == (False, "none", "1f1b", "none")
    assert layout.peak_memory_bytes > 18 * result.parameters
    assert "more memory than a GPU has" in next(document_of(result)).text


def test_sharding_divides_the_state(config_file, cluster_file):
    def bytes_a_parameter(shard):
        result = plan(
            config_file, cluster_file, gpus=64, batch=64, seq=8, tp=1, pp=1, dp=64, micro_batch=1, shard=shard
        )
        return result.layouts[0].peak_memory_bytes / result.parameters

    assert bytes_a_parameter("none") == pytest.approx(18, rel=0.01)
    assert bytes_a_parameter("optimizer") == pytest.approx(6 + 12 / 64, rel=0.03)
    assert bytes_a_parameter("full") < 2


def test_a_search_keeps_what_is_given_and_says_when_nothing_fits(config_file, cluster_file):
    result = plan(config_file, cluster_file, **JOB, tp=1, micro_batch=1, schedule="gpipe", top=2)
    assert {(row.tp, row.micro_batch, row.schedule, row.fits) for row in result.layouts} == {
        (1, 1, "gpipe", True)
    }
    assert [row.step_ms for row in result.layouts] == sorted(row.step_ms for row in result.layouts)
    nothing = plan(config_file, cluster_file, gpus=1, batch=1, seq=1024)
    assert not nothing.layouts
    assert nothing.too_large == nothing.considered == 2
    assert "No layout fits" in nothing.warnings[0]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"tp": 2, "pp": 2, "dp": 2, "micro_batch": 1}, "--tp 2 × --pp 2 × --dp 2 makes 8 ranks, not 4"),
        (
            {"tp": 1, "pp": 1, "dp": 4, "micro_batch": 3},
            "8 samples in the batch do not divide by --dp 4 × --micro-batch 3",
        ),
        ({"gpus": 5, "pp": 5}, "12 layers do not divide by --pp 5"),
        ({"gpus": 3, "tp": 3}, "32 attention heads do not divide by --tp 3"),
        ({"tp": 3}, "--tp 3 does not divide --gpus 4"),
        ({"dtype": "int8"}, "--dtype is 'int8'"),
        ({"target": "t4"}, "t4 has no bfloat16"),
        ({"objective": "money"}, "Choose time or energy"),
    ],
)
def test_clashes_name_their_numbers(config_file, cluster_file, choices, message):
    with pytest.raises(TorchtwinError, match=message):
        plan(config_file, cluster_file, **JOB | choices)


def test_the_command_gives_its_keys_and_a_command_that_trains(cli, cluster_file, tmp_path, capsys):
    config = tmp_path / "tiny model.json"
    config.write_text(json.dumps({"n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 64}), "utf-16")
    flags = "--gpus 1 --batch 4 --seq 16 --micro-batch 2 --recompute full --dtype FP32"
    result = cli.json(
        "plan", config, "--cluster", cluster_file, *flags.split(), "--timeline", tmp_path / "t.pftrace"
    )
    assert result["layouts"][0].keys() >= KEYS
    assert b"layer backward" in (tmp_path / "t.pftrace").read_bytes()
    words = shlex.split(result["layouts"][0]["command"])
    assert words[:6] == ["torchrun", "--standalone", "--nproc-per-node", "1", "-m", "torchtwin.strategies"]
    assert train([*words[6:], "--steps", "1", "--log-every", "1"]) == 0
    assert "step 1  loss" in capsys.readouterr().out


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe"])
def test_a_long_step_extended_from_short_ones_is_what_simulating_it_all_gives(everything, schedule):
    pricer, layouts, _ = everything
    layout = next(each for each in layouts if (each.pp, each.dp, each.micro_batch) == (2, 2, 1))
    layout = replace(layout, batch=320, schedule=schedule)
    whole, extended = pricer.simulate(layout), price(pricer, layout)
    assert len(shortened(layout)) == 2
    assert (extended.step_us, extended.energy_j) == pytest.approx((whole.step_us, whole.energy_j), rel=0.01)
    programs = [rank.typical_step.program for rank in whole.job.twin.ranks]
    assert extended.peak_bytes == pytest.approx(max(lifetimes(each).peak_bytes("cuda") for each in programs))


def test_a_huge_job_is_answered_or_refused(config_file, cluster_file):
    layout = {"tp": 1, "pp": 2, "dp": 2**19, "micro_batch": 1, "gpus": 2**20, "seq": 1024}
    small, large = (
        plan(config_file, cluster_file, **layout, batch=size).layouts[0] for size in (2**20, 2**30)
    )
    assert small.step_ms < large.step_ms < 1024 * small.step_ms
    for change, message in {"gpus": "--gpus cannot be", "seq": "too large to plan"}.items():
        with pytest.raises(TorchtwinError, match=message):
            plan(config_file, cluster_file, **layout | {change: 2**30}, batch=2**20)
