"""The memory of a whole job: what its recorded step does not show."""

import collections
import copy
import dataclasses
import itertools
import types
from contextlib import nullcontext, suppress
from typing import NamedTuple

import pytest
import torch
from torch import nn

import torchtwin
from torchtwin.agent.plan import Plan
from torchtwin.fake_cuda.device import FakeDevice
from torchtwin.recorder.fake.session import FakeSession
from torchtwin.recorder.memory_watch import MemoryWatch
from torchtwin.recorder.plugins import Capture
from torchtwin.recorder.protocol import CaptureSettings
from torchtwin.recorder.session import Session
from torchtwin.twin import JobMemory, Rank, file, passes

WIDTH = 128
WEIGHT_BYTES = 4 * WIDTH * WIDTH


class Delivered(Exception):
    pass


class Local(Capture):
    """The plug-in of `capture`, in this process, which spares each case the import of torch."""

    def __init__(self, device):
        self.device, self.outcomes = device, []
        link = types.SimpleNamespace(read=lambda *_: CaptureSettings(), send=self.take, send_last=self.stop)
        super().__init__(link, Plan(*[None] * 9))

    def take(self, kind, body):
        self.outcomes += [body] * (kind == "outcome")

    def stop(self, kind, body):
        self.outcomes.append(body)
        raise Delivered

    def close(self):
        self.steps.close()
        self._unmark()
        self._unwatch_loading()
        self._autocast.close()

    def _watch_for_exit(self):
        pass

    def _watch_memory(self):
        return (
            MemoryWatch(self.steps, self._new_session, is_fake=True)
            if self.device
            else super()._watch_memory()
        )

    def _new_session(self, skip):
        if self.device:
            return FakeSession(self.device, None, skip, 1, lambda: self.steps.optimizers, True)
        return UntimedSession(skip, 1, lambda: self.steps.optimizers, usual_shapes=True)


class UntimedSession(Session):
    def _schedule(self):
        return []


class Run(NamedTuple):
    path: object
    estimate: object


@pytest.fixture
def capture(tmp_path, monkeypatch):
    monkeypatch.setattr("torchtwin.recorder.choice._MOST_WATCHED", 12)
    monkeypatch.setattr("torchtwin.recorder.choice._BEFORE_TRAINING", 1)
    monkeypatch.setattr("torchtwin.recorder.memory_watch._MOST_FAKE_STEPS", 30)
    monkeypatch.setattr("torchtwin.agent.steps._CALLS_WITHOUT_ONE", 0)

    def run(job, device):
        with FakeDevice() if device == "cuda" else nullcontext() as fake:
            plugin = Local(fake)
            try:
                with suppress(Delivered):
                    job(device)
                    plugin.finish(failed=False)
            finally:
                plugin.close()
        (path := tmp_path / "job.twin").write_bytes(plugin.outcomes[0].twin)
        return Run(path, torchtwin.estimate(path, "l4"))

    return run


def true_peak(job):
    """What the fake device's allocator sees when the job runs to its end."""
    with FakeDevice() as fake:
        job("cuda")
        return fake.gpus.memory.device_usage.peak


def training(*, extras=lambda model, device: None, rows=lambda step: 16, after=lambda *_: None, steps=40):
    def job(device):
        model = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False), nn.Tanh()).to(device)
        optimizer, dataset = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(4096, WIDTH)
        held = extras(model, device)
        for step in range(steps) if steps else itertools.count():
            output = model(dataset[: rows(step)].to(device))
            output.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            after(step, model, held, output.detach())
            del output

    return job


def copies(model, device):
    averages = [each.detach().clone() for each in model.parameters()]
    on_host = [each.detach().cpu().clone() for each in model.parameters()], torch.randn(999, WIDTH)
    return copy.deepcopy(model), averages, torch.zeros(3, WIDTH, WIDTH, device=device), on_host


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_tensors_that_the_step_never_touches_count_unless_they_stay_on_the_host(capture, device):
    path, result = capture(training(extras=copies), device)
    assert (result.peak.cause, result.peak.untouched_bytes) == ("untouched", 5 * WEIGHT_BYTES)
    assert result.peak_memory_bytes == result.step_peak_memory_bytes + 5 * WEIGHT_BYTES
    assert result.peak_memory_bytes == pytest.approx(true_peak(training(extras=copies)), rel=0.03)
    assert torchtwin.estimate(path, cluster="dgx-h100").peak_memory_bytes == result.peak_memory_bytes

    twin = file.load(path)
    assert passes.anonymize(twin).rank().steps[0].job_memory == twin.rank().steps[0].job_memory
    assert passes.select(twin, passes.Part(phase="forward")).rank().steps[0].job_memory is None


def evaluate(step, model, held, output):
    if step == 9:
        with torch.no_grad():
            model(output.new_ones(2048, WIDTH))


def average(step, model, held, output):
    if step == 9:
        with torch.no_grad():
            torch.stack([model[0].weight] * 20)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("job", "cause"),
    [
        (training(after=evaluate), "evaluation"),
        (training(after=average), "other_step"),
        (training(rows=lambda step: 4096 if step == 7 else 16), "larger_batch"),
    ],
)
def test_the_fullest_kind_of_step_sets_the_peak(capture, device, job, cause):
    result = capture(job, device).estimate
    assert (result.peak.cause, result.fits) == (cause, True)
    assert result.peak_memory_bytes == pytest.approx(true_peak(job), rel=0.02)
    assert result.step_peak_memory_bytes < 3 * WEIGHT_BYTES


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_an_evaluation_before_training_will_come_again_beside_the_optimizers_state(capture, device):
    def job(device, every=1000):
        model = nn.Linear(WIDTH, WIDTH, bias=False).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(50 if every > 2 else 3):
            with torch.set_grad_enabled(False):
                model(torch.ones(512, WIDTH, device=device)) if step % every == 0 else None
            model(torch.ones(1, WIDTH, device=device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    result = capture(job, device).estimate
    assert result.peak_memory_bytes == pytest.approx(true_peak(lambda device: job(device, 2)), rel=0.01)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("way", ["experts", "guidance"])
def test_a_generation_whose_steps_differ_grows_in_a_straight_line(capture, device, way):
    @torch.no_grad()
    def job(device):
        model, x = Decoder().to(device), torch.ones(16, 1, WIDTH, device=device)
        caches = [model(x)[1] for _ in range(1 + (way == "guidance"))]
        for token in range(100):
            caches[0] = model(x.neg() if way == "experts" and token % 2 else x, caches[0])[1]
            if way == "guidance":
                caches[1] = model(x, caches[1])[1]

    result = capture(job, device).estimate
    assert result.peak.cause == "full_length" and result.peak.steps_watched < 40
    assert result.peak_memory_bytes == pytest.approx(true_peak(job), rel=0.05)


def test_a_fake_capture_waits_for_an_evaluation_and_says_if_none_came(capture):
    late = capture(training(after=lambda step, *rest: evaluate(step - 15, *rest)), "cuda").estimate
    assert (late.peak.cause, late.peak.missed_evaluation) == ("evaluation", False)
    later = capture(training(after=lambda step, *rest: evaluate(step - 25, *rest)), "cuda").estimate
    assert later.fits and "evaluation-not-seen" in later.warning_codes


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize(("most", "part", "fits"), [(None, ..., None), (None, 0, True), (3, ..., True)])
def test_outputs_that_pile_up_without_end_leave_the_verdict_open(capture, device, most, part, fits):
    job = training(
        extras=lambda *_: collections.deque(maxlen=most),
        rows=lambda step: 64,
        after=lambda step, model, held, output: held.append(output[part].clone()),
        steps=None,
    )
    result = capture(job, device).estimate
    assert result.fits is fits and ("memory-grows" in result.warning_codes) == (fits is None)
    assert result.peak.growth_bytes_per_step == (0 if fits else 4 * 64 * WIDTH)


class Decoder(nn.Module):
    def __init__(self, window=None):
        super().__init__()
        self.key, self.window = nn.Linear(WIDTH, WIDTH, bias=False), window

    def forward(self, x, cache=None):
        keys = self.key(x) if cache is None else torch.cat([cache, self.key(x)], 1)
        return ((x @ keys.mT).softmax(-1) @ keys)[:, -1:].clone(), keys[
            :, -self.window :
        ] if self.window else keys


def generation(way, device, prompt=4, length=90, batch=2):
    model, x = (
        Decoder(50 if way == "window" else None).to(device),
        torch.ones(batch, prompt, WIDTH, device=device),
    )
    with torch.no_grad():
        if way in ("no cache", "cropped"):
            block, x = 70 if way == "cropped" else 1000, x[..., :1]
            for _ in range(length):
                context = x if x.size(1) <= block else x[:, -block:]
                x = torch.cat([x, model(context.repeat(1, 1, WIDTH))[0][..., :1]], 1)
            return
        x, cache = model(x)
        while way == "while" and cache.shape[1] < length:
            x, cache = model(x, cache)
        for _ in itertools.repeat(0) if way == "endless" else ():
            x, cache = model(x, cache)
        count = 0 if way == "while" else length
        for _token in range(count):
            x, cache = model(x, cache)


@pytest.mark.parametrize(
    ("way", "device"),
    [*((way, "cuda") for way in ("for", "while", "window", "no cache", "cropped")), ("for", "cpu")],
)
def test_a_generation_is_followed_to_its_last_token(capture, way, device):
    result = capture(lambda device: generation(way, device), device).estimate
    assert (result.peak.cause, result.fits) == ("full_length", True) and result.peak.steps_watched < 40
    truth = true_peak(lambda device: generation(way, device))
    assert result.peak_memory_bytes == pytest.approx(truth, rel=0.001 if way in ("for", "while") else 0.03)


def test_a_cache_that_outgrows_the_gpu_does_not_fit_and_an_endless_one_may_not(capture):
    result = capture(lambda device: generation("for", device, length=8188, batch=4096), "cuda").estimate
    # The old cache and the new one are both alive.
    assert result.fits is False and result.peak_memory_bytes == pytest.approx(2 * 16 * 2**30, rel=0.01)
    result = capture(lambda device: generation("endless", device), "cuda").estimate
    assert result.fits is None and result.peak.most_bytes is None
    assert result.peak.growth_bytes_per_step == pytest.approx(2 * 2 * 4 * WIDTH, rel=0.02)


def one_token(device, batch=64):
    return nn.Linear(WIDTH, WIDTH, bias=False).to(device), torch.ones(batch, 1, WIDTH, device=device)


def decode(model, x, tokens, cache=None):
    cache = x if cache is None else cache
    for _token in range(tokens):
        cache = torch.cat([cache, model(x)], 1)
    return cache


def chat(model, x, turns=3):
    cache = x
    for _turn in range(turns):
        for _token in range(40):
            cache = torch.cat([cache, model(x)], 1)


def prompts(model, x, turns=3):
    for _prompt in range(turns):
        cache = x
        for _token in range(40):
            output = torch.cat([cache, model(x)], 1)  # It outlives the pass, and is not read in the next.
            cache = output


def warm_up_in_a_loop(model, x):
    for request in ({"tokens": 40}, {"tokens": 100}, {"tokens": 50}): decode(model, x, request["tokens"])  # fmt: skip  # noqa: E701


def warm_up_call(model, x):
    decode(model, x, 40)
    decode(model, x, 100)


def pages(model, x, size=12):
    blocks = []
    for token in range(10 * size):
        if token % size == 0:
            blocks.append(x.new_empty(size, *x.shape))
        blocks[-1][token % size] = model(x)


def regrown(model, x, size=12, first=0):
    cache = x.new_empty(first, *x.shape)
    for token in range(10 * size):
        if token == len(cache):
            cache = torch.cat([cache, x.new_empty(size, *x.shape)])
        model(x + cache[: token + 1].mean(0))


def flushed(model, x, size=20):
    outputs = []
    for _batch in range(5 * size):
        outputs.append(model(x))
        if len(outputs) == size:
            torch.cat(outputs)
            outputs.clear()


def queued(model, x):
    recent = collections.deque(maxlen=60)
    for _token in range(120):
        recent.append(model(x))
        torch.stack(list(recent))


def inference(script, batch=64, **options):
    return torch.no_grad()(lambda device: script(*one_token(device, batch), **options))


@pytest.mark.parametrize(
    "script", [chat, prompts, warm_up_in_a_loop, warm_up_call, pages, regrown, flushed, queued]
)
def test_growth_is_followed_through_outer_loops_blocks_and_bounded_buffers(capture, script):
    result = capture(inference(script), "cuda").estimate
    assert result.fits and result.peak.steps_watched < 40
    assert result.peak_memory_bytes == pytest.approx(true_peak(inference(script)), rel=0.02)


def test_outputs_that_are_kept_and_fed_back_count_on_a_cpu_too(capture):
    def keep(model, x):
        outputs = [x]
        for _token in range(100):
            outputs.append(model(outputs[-1]))

    result = capture(inference(keep), "cpu").estimate
    assert result.peak.most_bytes == pytest.approx(true_peak(inference(keep)), rel=0.06)


def chat_through_a_function(model, x):
    cache = None
    for _turn in range(100):
        cache = decode(model, x, 40, cache)


def larger_batch_later(model, x):
    for batch in (2, len(x)):
        decode(model, x[:batch], 4000)


@pytest.mark.parametrize(
    ("script", "options", "fits"),
    [
        (chat, {"turns": 100}, False),
        (prompts, {"turns": 100}, True),
        (chat_through_a_function, {}, None),
        (larger_batch_later, {}, None),
        (pages, {"size": 400}, None),
        (regrown, {"size": 400}, None),
        (regrown, {"size": 200, "first": 2000}, True),
        (flushed, {"size": 1000}, None),
    ],
)
def test_the_verdict_is_open_only_where_the_end_of_a_growth_is(capture, script, options, fits):
    result = capture(inference(script, batch=16384, **options), "cuda").estimate  # 8 MiB a token
    assert result.fits is fits and ("memory-grows" in result.warning_codes) == (fits is None)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_long_prefill_sets_the_peak(capture, device):
    result = capture(lambda device: generation("for", device, prompt=700, length=8), device).estimate
    assert result.peak.cause == "prefill"
    truth = true_peak(lambda device: generation("for", device, prompt=700, length=8))
    assert result.peak_memory_bytes == pytest.approx(truth, rel=0.01)


def test_transformers_generate_is_followed_to_its_max_length(capture):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}

    def job(device):
        model = (
            transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes)).to(device).eval()
        )
        model.generate(torch.ones(8, 2, dtype=torch.long, device=device), max_length=70, eos_token_id=None)

    result = capture(job, "cuda").estimate
    assert result.peak.steps_watched < 40 and result.peak_memory_bytes == true_peak(job)


def test_the_fullest_rank_decides_unless_one_is_named(capture):
    path, alone = capture(training(steps=5), "cuda")
    twin = file.load(path)
    step = twin.rank().steps[0]
    heavy = dataclasses.replace(step, job_memory=JobMemory(untouched_bytes=30 * 2**30))
    ranks = (Rank(0, (step,)), Rank(1, (heavy,)), Rank(2, (step,)))
    file.save(dataclasses.replace(twin, ranks=ranks, world_size=3), path, force=True)
    for result in torchtwin.estimate(path, "l4"), torchtwin.estimate(path, "l4", cluster="dgx-h100"):
        assert (result.fits, result.peak.rank) == (False, 1)
        assert result.peak_memory_bytes == alone.step_peak_memory_bytes + 30 * 2**30
    assert torchtwin.estimate(path, "l4", rank=2).peak_memory_bytes == alone.peak_memory_bytes


def language_model(batch, *, batch_first=True):
    def job(device):
        layer = nn.TransformerEncoderLayer(512, 8, dropout=0.0, batch_first=batch_first)
        model = nn.Sequential(nn.Embedding(32768, 512), layer, nn.Linear(512, 32768)).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        text = torch.zeros((batch, 512) if batch_first else (512, batch), dtype=torch.long, device=device)
        for _ in range(5):
            with torch.autocast(device, torch.bfloat16):
                nn.functional.cross_entropy(model(text).flatten(0, 1), text.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()

    return job


@pytest.mark.parametrize(("recorded", "batch_first"), [(1, True), (400, False)])
def test_the_largest_batch_fits_when_it_is_recorded_and_a_larger_one_does_not(capture, recorded, batch_first):
    result = capture(language_model(recorded, batch_first=batch_first), "cuda").estimate
    assert (result.batch.recorded, result.fits) == (recorded, recorded == 1)
    for size, fits in ((result.batch.largest, True), (result.batch.largest + 2, False)):
        assert capture(language_model(size, batch_first=batch_first), "cuda").estimate.fits is fits


def test_a_table_that_is_larger_than_the_batch_is_not_taken_for_it(capture):
    class Positioned(nn.Embedding):
        def forward(self, text, table):
            x = (super().forward(text) + table)[:, None]
            return nn.functional.scaled_dot_product_attention(x, x, x)

    def job(device):
        model, table = Positioned(100, 64).to(device), torch.ones(512, 64, device=device)
        optimizer = torch.optim.SGD(model.parameters())
        for _ in range(5):
            model(torch.zeros(2, 512, dtype=torch.long, device=device), table).sum().backward()
            optimizer.step()

    assert capture(job, "cuda").estimate.batch.recorded == 2


def test_the_largest_batch_counts_a_full_cache_though_loading_was_fuller(capture):
    def job(batch):
        def run(device):
            torch.empty(2**33, dtype=torch.uint8, device=device)
            generation("for", device, length=2000, batch=batch)

        return run

    result = capture(job(2), "cuda").estimate
    assert result.peak.cause == "setup"
    for size, fits in ((result.batch.largest * 0.9, True), (result.batch.largest * 1.1, False)):
        assert capture(job(int(size)), "cuda").estimate.fits is fits


def test_the_largest_batch_is_unknown_while_memory_grows(capture):
    job = training(
        extras=lambda *_: [], after=lambda step, model, held, output: held.append(output), rows=lambda _: 64
    )
    batch = capture(job, "cuda").estimate.batch
    assert (batch.recorded, batch.largest, batch.unknown_because) == (64, None, "memory still grows")


def test_the_hosts_ram_holds_a_model_that_is_built_there(capture):
    def built_on_the_host(model, device):
        return nn.Linear(2**15, 2**15, bias=False).to(device)

    host = capture(training(extras=built_on_the_host), "cuda").estimate.host_memory
    assert host.tensor_bytes == 4 * 2**30
    assert host.total_bytes - host.tensor_bytes == host.process_bytes + host.workers_bytes > 2**27
    assert capture(training(), "cpu").estimate.host_memory is None
