"""The engines' rules, on requests that are few enough to follow by hand, and on random ones."""

import numpy as np
import pytest

from tests.serving.replicas import replica
from torchtwin.planning.serving.engines import ENGINES
from torchtwin.planning.serving.loads import Requests
from torchtwin.planning.serving.memory import Footprint
from torchtwin.planning.serving.running import Server
from torchtwin.planning.serving.scheduler import Request, Scheduler


def batches(engine, requests, cache=10**6, max_batch=8, max_tokens=100):
    """Each one's decoding requests and prefill tokens, and the preemptions. A token takes one byte."""
    scheduler, found, ended = (
        Scheduler(ENGINES[engine], Footprint(0, 0, cache, 1, (), 0), max_batch, max_tokens),
        [],
        [],
    )
    for number, (prompt, output) in enumerate(requests):
        scheduler.add(Request(number, prompt, 0, output, 0))
    made = 0
    while scheduler.held:
        batch = scheduler.schedule()
        assert 0 < batch.tokens <= max_tokens and batch.requests <= max_batch
        assert batch.decodes * (batch.context + 1) + batch.chunks * batch.chunk <= cache + 1e-6
        found.append((batch.decodes, batch.tokens - batch.decodes))
        made += scheduler.advance(1, [], ended)
    assert made == sum(output for _, output in requests) and sorted(ended) == list(range(len(requests)))
    return found, scheduler.preemptions


def test_vllm_fills_a_batch_with_chunks_beside_its_decoding():
    assert batches("vllm", [(30, 4), (200, 2)])[0] == [(0, 100), (1, 99), (1, 31), (2, 0)]


def test_sglang_stops_decoding_while_it_prefills():
    assert batches("sglang", [(30, 4), (200, 2)])[0] == [(0, 100), (0, 100), (0, 30), (2, 0), (1, 0), (1, 0)]


def test_a_request_waits_for_a_place_in_the_batch():
    assert batches("vllm", [(10, 2)] * 3, max_batch=2)[0] == [(0, 20), (2, 0), (0, 10), (1, 0)]


def test_vllm_preempts_the_newest_request_and_computes_it_again():
    found, preemptions = batches("vllm", [(10, 8), (10, 8)], cache=26)
    assert (found[:5], preemptions) == ([(0, 20), (2, 0), (2, 0), (2, 0), (1, 0)], 1)
    assert found[8:] == [(0, 14), (1, 0), (1, 0), (1, 0)]


def test_trtllm_starts_only_what_it_can_finish():
    assert batches("trtllm", [(10, 8), (10, 8)], cache=26) == ([(0, 10), *[(1, 0)] * 7] * 2, 0)


@pytest.mark.parametrize("engine", ENGINES)
def test_every_request_gets_all_its_tokens_within_the_limits(engine):
    chance, preempted = np.random.default_rng(0), 0
    for _ in range(40):
        requests = chance.integers(1, (150, 60), (30, 2)).tolist()
        preempted += batches(engine, requests, int(chance.integers(210, 900)), int(chance.integers(1, 20)))[1]
    assert (preempted == 0) == (engine == "trtllm")


@pytest.mark.parametrize("split", [{}, {"ep": 4, "engine": "trtllm"}, {"pp": 2, "engine": "sglang"}])
def test_like_rounds_are_run_at_once_with_no_change(split, monkeypatch):
    own, chance = replica("experts", **split), np.random.default_rng(1)
    requests = Requests(*chance.integers(1, (3000, 200), (60, 2)).T, chance.exponential(0.05, 60).cumsum())
    memory = own.memory._replace(cache=own.memory.of(14_000))
    quick = Server(own.rounds, memory, 16, requests, 0).run()
    monkeypatch.setattr("torchtwin.planning.serving.running._LONGEST_STRETCH", 1)
    slow = Server(own.rounds, memory, 16, requests, 0).run()
    assert quick.totals.tokens == slow.totals.tokens == requests.outputs.sum()
    assert np.nanmean(quick.tpot_s) == pytest.approx(np.nanmean(slow.tpot_s), rel=0.02)
    assert quick.ttft_s.mean() == pytest.approx(slow.ttft_s.mean(), rel=0.05)
    assert quick.totals.energy_j == pytest.approx(slow.totals.energy_j, rel=0.01)


@pytest.mark.parametrize(("clients", "max_batch"), [(500, 500), (600, 40)])
def test_a_shortened_loop_stands_for_the_whole_one(clients, max_batch):
    own = replica()
    short, whole = (own.closed_loop(clients, 1, max_batch, count=count) for count in (0, 10 * clients))
    assert (short.ttft.mean, short.tpot.mean, short.tokens_per_s) == pytest.approx(
        (whole.ttft.mean, whole.tpot.mean, whole.tokens_per_s), rel=0.05
    )
