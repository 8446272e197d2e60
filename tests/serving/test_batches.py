"""A served batch is a twin, and its price is the estimator's."""

import numpy as np
import pytest

from tests.planning.jobs import MODELS
from tests.serving.replicas import replica
from torchtwin.estimator import Settings
from torchtwin.hardware.network import Network
from torchtwin.models import read_model
from torchtwin.ops import flops
from torchtwin.planning.layout import Layout
from torchtwin.planning.passes.pieces import size_of
from torchtwin.planning.serving.engines import Host, Kernels
from torchtwin.planning.serving.rounds import Rounds
from torchtwin.planning.serving.routing import routing_of
from torchtwin.planning.serving.writer import Batch

NO_HOST = Host(*[0.0] * len(Host.__struct_fields__))
SPLITS = [{}, {"tp": 4, "dtype": "fp8", "kv_dtype": "fp8"}, {"tp": 2, "dtype": "nvfp4", "target": "b200"}]


def parameters(model):
    passes = replica(model).rounds.prices.passes
    return sum(
        passes.written(piece, Batch(1, 1)).parameters * count for piece, count in passes.counts.items()
    )


@pytest.mark.parametrize("name", MODELS)
def test_the_grid_of_prices_agrees_with_the_simulated_twin(name):
    splits = [*SPLITS, *[{"ep": 4}, {"tp": 4, "ep": 4, "dtype": "int4"}] * bool(MODELS[name].experts)]
    for number, split in enumerate(splits):
        rounds = Rounds(replica(name, **split).rounds.prices, NO_HOST)
        batch = [Batch(40, 3000), Batch(20, 700, 3, 900, 1500), Batch(0, 0, 1, 5000)][
            (number + len(name)) % 3
        ]
        found, simulated = rounds.of([batch] * rounds.layout.dp), rounds.simulate(batch)
        assert found.seconds * 1e6 == pytest.approx(simulated.step_us, rel=0.04), split
        assert found.energy_j * rounds.layout.gpus == pytest.approx(simulated.energy_j, rel=0.04), split


def test_a_pipelines_twin_has_all_its_stages():
    whole, piped = (replica(**split).rounds.prices.passes.twin(Batch(8, 100)) for split in ({}, {"pp": 2}))
    first, last, both = (
        sum(flops(call) * count for call, count in rank.steps[0].program.counted_calls())
        for rank in (*piped.ranks, *whole.ranks)
    )
    assert first + last == both and 0 < first < last
    assert replica(pp=2).rounds.simulate(Batch(8, 100)).step_us > 0


@pytest.mark.parametrize("name", MODELS)
def test_it_has_the_parameters_that_plan_counts(name):
    assert parameters(name) == pytest.approx(
        size_of(MODELS[name], Layout(batch=1, seq=2)).parameters, rel=0.003
    )


def test_so_do_published_models(data):
    for name in (
        "deepseek-ai--DeepSeek-R1",
        "zai-org--GLM-5",
        "Qwen--Qwen3.5-397B-A17B",
        "openai--gpt-oss-120b",
    ):
        model = read_model(data / "model_configs" / f"{name}.json")
        assert parameters(model) == pytest.approx(
            size_of(model, Layout(batch=1, seq=2)).parameters, rel=0.003
        )


def test_a_decoding_batch_has_two_flops_for_each_weight_and_cached_value():
    program = replica().rounds.prices.passes.twin(Batch(3, 999)).ranks[0].steps[0].program
    weights = 8 * (2048 * (2048 + 2 * 512) + 2048 * 2048 + 3 * 2048 * 8192) + 2048 * 32768
    attention = 8 * 16 * 1000 * 2 * 128
    assert sum(flops(call) * count for call, count in program.counted_calls()) == 2 * 3 * (
        weights + attention
    )


@pytest.mark.parametrize(
    ("name", "split", "token_bytes"),
    [
        ("dense", {}, 8 * 2 * 4 * 128 * 2),
        ("dense", {"kv_dtype": "fp8", "tp": 2}, 8 * 2 * 2 * 128),
        ("dense", {"tp": 8}, 8 * 2 * 128 * 2),  # Two ranks hold each head.
        ("dense", {"pp": 2}, 4 * 2 * 4 * 128 * 2),
        ("latent", {"tp": 4}, 8 * 576 * 2),
    ],
)
def test_the_kv_cache_of_a_token(name, split, token_bytes):
    assert replica(name, **split).memory.token == token_bytes


def test_windows_and_states_do_not_grow():
    windowed, recurrent = replica("tied").memory, replica("linear").memory
    assert windowed.of(9000) - windowed.of(8000) == (windowed.of(200) - windowed.of(100)) * 10 / 2
    assert (
        recurrent.of(0) > 6 * 16 * 128 * 128 * 4
        and recurrent.of(9000) - recurrent.of(8999) < replica().memory.token
    )


def test_weights_take_their_formats_bits():
    wide, fp8, int4 = (replica(dtype=dtype).memory.weights for dtype in ("bfloat16", "fp8", "int4"))
    words = 2 * 2 * 2048 * 32768
    assert (fp8 - words, int4 - words) == pytest.approx(((wide - words) / 2, (wide - words) * 4.25 / 16))


@pytest.mark.parametrize(("tokens", "gpus"), [(1, 1), (3, 1), (12, 4), (200, 4)])
def test_the_experts_that_are_touched_are_those_of_random_routing(tokens, gpus):
    layer, chance = MODELS["experts"].experts, np.random.default_rng(0)
    chosen = chance.random((2000, tokens, layer.count)).argsort(axis=2).argsort(axis=2) < layer.top_k
    touched = chosen.any(axis=1).reshape(2000, gpus, -1).sum(axis=2)
    found = routing_of(layer, tokens, gpus, Kernels(routing_skew=1e-3, imbalance=1))
    assert (found.experts, found.most_experts) == pytest.approx(
        (touched.mean(), touched.max(axis=1).mean()), rel=0.07
    )
    assert found.rows == pytest.approx(tokens * layer.top_k / gpus)
    assert routing_of(layer, tokens, gpus, Kernels(routing_skew=1)).experts <= found.experts * 1.0001


def test_an_engines_own_all_reduce_wins_only_small_messages():
    cluster = replica(tp=8).rounds.prices.machine.cluster
    layout = cluster.layout(range(8))
    names = [
        Network(cluster).transfer("all_reduce", size, layout).algorithm for size in (2**12, 2**20, 2**28)
    ]
    assert names[:2] == ["one-shot", "two-shot"] and "shot" not in names[2]


@pytest.mark.parametrize("limit_w", [400, 150])
def test_a_power_limit_holds(limit_w):
    free, held = (
        replica(settings=Settings(power_limit_w=each)).rounds.of([Batch(0, 0, 2, 4096)])
        for each in (None, limit_w)
    )
    assert held.energy_j / held.seconds <= limit_w < free.energy_j / free.seconds
    assert held.seconds > free.seconds and held.clock_mhz < free.clock_mhz
