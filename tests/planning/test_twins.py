"""The twins that plans write: against counts by hand, and against themselves with nothing condensed."""

from collections import Counter

import pytest

from tests.planning.jobs import MODELS, drawn, layout, pricer
from torchtwin.ops import WAIT, flops
from torchtwin.planning.floors import Floors
from torchtwin.planning.passes.pieces import size_of
from torchtwin.planning.probe import Part
from torchtwin.twin import lifetimes
from torchtwin.twin.validation import check_program, check_twin

SEQ, HIDDEN, LAYERS = 4096, 2048, 8
ACTIVATION = SEQ * HIDDEN * 2
LAYER = HIDDEN * (2 * HIDDEN + 2 * 512 + 3 * 8192 + 2)
PARAMETERS = LAYERS * LAYER + 2 * 32768 * HIDDEN + HIDDEN


def job(name="dense", **given):
    chosen = layout(MODELS[name], **{"batch": given.get("dp", 1), "seq": SEQ} | given)
    return pricer(MODELS[name], chosen.world_size), chosen


def program_of(planner, chosen):
    return planner.twin(chosen).ranks[0].typical_step.program


def sent(name="dense", **given):
    """The bytes of the first rank's large messages."""
    found = Counter()
    for call, count in program_of(*job(name, **given)).counted_calls():
        if call.collective and call.collective.message_bytes > 1 << 16:
            found[call.collective.kind] += count * call.collective.message_bytes
    return dict(found)


def parts(name="dense", **given):
    planner, chosen = job(name, **given)
    return planner.timing(chosen).parts_us


def needs(name="dense", **given):
    planner, chosen = job(name, **given)
    return planner.needs(chosen)


@pytest.mark.parametrize("seed", range(42))
def test_any_layout_gives_a_sound_twin_whose_condensed_step_is_the_whole_one(seed):
    planner, chosen = drawn(seed)
    twin, timing, needed = planner.twin(chosen), planner.timing(chosen), planner.needs(chosen)
    check_twin(twin)
    for rank in twin.ranks:
        check_program(program := rank.typical_step.program)
        under_way = set()
        for op in program:
            if op.call == WAIT:
                under_way.remove(op.inputs[0].tensor)
            elif op.call.collective and not op.call.collective.blocking:
                assert op.outputs[0].tensor not in under_way
                under_way.add(op.outputs[0].tensor)
        assert not under_way
    whole = planner.simulate(chosen)
    assert timing.step_us == pytest.approx(whole.step_us, rel=0.04)
    assert timing.step_us == pytest.approx(timing.parts_us.sum())
    assert timing.energy_j * chosen.world_size == pytest.approx(whole.energy_j, rel=0.06)
    fullest = twin.ranks[needed.stage].typical_step.program
    assert needed.peak_bytes == pytest.approx(lifetimes(fullest).peak_bytes("cuda"), rel=0.03)
    for floor in (Floors(planner).of(chosen), Floors(planner).of_split(chosen)):
        assert floor.step_us <= timing.step_us
        assert floor.energy_j <= timing.energy_j


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"dp": 4}, {"all_reduce": 4 * PARAMETERS}),
        ({"dp": 4, "grad_dtype": "bfloat16"}, {"all_reduce": 2 * PARAMETERS}),
        (
            {"dp": 4, "batch": 12, "shard": "optimizer"},
            {"reduce_scatter": 4 * PARAMETERS, "all_gather": 2 * PARAMETERS},
        ),
        (
            {"dp": 4, "batch": 12, "shard": "gradients"},
            {"reduce_scatter": 3 * 4 * PARAMETERS, "all_gather": 2 * PARAMETERS},
        ),
        # Only the embedding stays gathered for the backward pass.
        (
            {"dp": 4, "shard": "full"},
            {"reduce_scatter": 4 * PARAMETERS, "all_gather": 4 * PARAMETERS - 2 * 32768 * HIDDEN},
        ),
        ({"tp": 2}, {"all_reduce": (4 * LAYERS + 2) * ACTIVATION}),
        ({"pp": 2, "batch": 4}, {"send": 4 * ACTIVATION, "recv": 4 * ACTIVATION}),
        ({"pp": 2, "batch": 4, "interleave": 2}, {"send": 12 * ACTIVATION, "recv": 12 * ACTIVATION}),
    ],
)
def test_the_bytes_that_each_split_sends(given, expected):
    assert sent(**given) == pytest.approx(expected, rel=0.002)


def test_experts_and_contexts_send_their_tokens():
    assert sent("experts", dp=4, ep=4)["all_to_all"] == LAYERS * 4 * 2 * ACTIVATION
    keys_and_values = ACTIVATION // 2
    assert sent(cp=4)["all_gather"] == LAYERS * 2 * keys_and_values
    assert (
        sent(cp=4, cp_mode="all-to-all")["all_to_all"] == LAYERS * 2 * (2 * ACTIVATION + keys_and_values) // 4
    )
    hybrid = sent(dp=16, shard="hybrid", shard_size=8)
    assert hybrid["all_reduce"] == pytest.approx(hybrid["reduce_scatter"] / 8, rel=0.002)


@pytest.mark.parametrize("split", [{"tp": 4}, {"cp": 4}, {"cp": 4, "cp_mode": "all-to-all"}])
def test_splitting_a_sequence_splits_its_gemms(split):
    def gemm_flops(**given):
        calls = program_of(*job(**given)).counted_calls()
        return sum(count * flops(call) for call, count in calls if "mm" in call.name)

    assert (
        4 * gemm_flops(**split) == gemm_flops() == 6 * SEQ * (LAYERS * (LAYER - 2 * HIDDEN) + 32768 * HIDDEN)
    )


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, 18),
        ({"shard": "optimizer"}, 6 + 12 / 64),
        ({"shard": "optimizer", "grad_dtype": "bfloat16"}, 4 + 16 / 64),
        ({"offload": "optimizer"}, 6),
    ],
)
def test_the_bytes_of_a_parameter(given, expected):
    found = needs("gpt", dp=64, seq=8, **given)
    parameters = size_of(MODELS["gpt"], job("gpt")[1]).parameters
    state = found.memory.parts
    held = state.weights_bytes + state.gradients_bytes + state.optimizer_bytes
    assert held / parameters == pytest.approx(expected, rel=0.03)
    assert found.host_bytes / parameters == pytest.approx(12 * ("offload" in given), rel=0.01)


def test_adapters_train_little_and_quantized_weights_take_a_quarter():
    tuned = {"trainer": "transformers", "lora": 16, "seq": 128}
    adapters = LAYERS * 16 * (2 * 2 * HIDDEN + 2 * (HIDDEN + 512) + 3 * (HIDDEN + 8192))
    assert size_of(MODELS["dense"], job(**tuned)[1]).trained_parameters == adapters
    plain, narrow = (needs(**tuned, quantize=each).memory.parts.weights_bytes for each in ("none", "nf4"))
    assert plain - narrow == pytest.approx(LAYERS * LAYER * (2 - 4.127 / 8), rel=0.01)


def test_each_way_to_shrink_activations_costs_time():
    usual = {"batch": 4, "micro_batch": 4}
    whole = needs(**usual).memory.parts.activations_bytes
    for given, part in (
        ({"recompute": "full"}, Part.RECOMPUTATION),
        ({"offload": "activations"}, Part.OFFLOADING),
    ):
        assert needs(**usual, **given).memory.parts.activations_bytes < whole / 3
        assert parts(**usual, **given)[part] > 0.15 * parts(**usual).sum()
        assert parts(**usual)[part] == 0


def test_chunks_and_deferred_gradients_shrink_the_bubble():
    def bubble(**given):
        return parts("gpt", pp=4, batch=8, seq=2048, stage_layers=given.pop("cuts", (3,) * 4), **given)[
            Part.PIPELINE
        ]

    assert bubble(schedule="zero-bubble") < 0.8 * bubble()
    assert bubble(interleave=3, cuts=(1,) * 12) < 0.8 * bubble()
    assert bubble(cuts=(6, 2, 2, 2)) > 1.5 * bubble()


def test_overlap_hides_transfers_and_slows_kernels():
    apart, beside = (
        parts(dp=16, batch=64, micro_batch=4, shard="full", overlap=each) for each in ("none", "dp")
    )
    assert beside[Part.DATA_PARALLEL] < 0.5 * apart[Part.DATA_PARALLEL]
    assert beside[Part.CONTENTION] > 0 == apart[Part.CONTENTION]


def test_windows_and_eight_bits_save_time():
    long = {"seq": 32768}
    assert parts("tied", **long)[Part.ATTENTION] < 0.75 * 2 * parts(**long)[Part.ATTENTION]
    assert 0.5 < parts(**long, dtype="fp8")[Part.GEMM] / parts(**long)[Part.GEMM] < 0.8


def test_model_flops_leave_out_recomputation():
    plain, recomputed = (size_of(MODELS["dense"], job(recompute=each)[1]) for each in ("none", "full"))
    per_token = 6 * (LAYERS * (LAYER - 2 * HIDDEN) + 32768 * HIDDEN) + 12 * LAYERS * SEQ * HIDDEN
    assert plain == recomputed == (PARAMETERS, PARAMETERS, PARAMETERS, per_token * SEQ)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero-bubble"])
def test_a_long_step_extended_from_short_ones_is_what_simulating_it_all_gives(schedule):
    planner, chosen = job(pp=2, dp=2, batch=80, schedule=schedule)
    assert planner.timing(chosen).step_us == pytest.approx(planner.simulate(chosen).step_us, rel=0.02)
