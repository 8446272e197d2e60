"""The public traces."""

import csv
import re

import pytest

from tests.formats.made_up import kernel_count, names, step_of
from torchtwin.formats.inputs import read_inputs
from torchtwin.ops import Unknown
from torchtwin.twin import NONE
from torchtwin.twin.validation import check_program


def test_every_file_opens_with_the_kernels_that_the_index_lists(data):
    folder = data / "traces" / "public"
    with (folder / "INDEX.tsv").open() as index:
        expected = {folder / row["file"]: row["gpu_kernels"] for row in csv.DictReader(index, delimiter="\t")}
    for path in sorted((data / "traces").rglob("*.*")):
        if path.suffix != ".tsv":
            twin = read_inputs(path, salvage="truncated" in path.name)
            check_program(twin.rank().typical_step.program)
            assert expected.get(path, "") in ("", str(kernel_count(twin))), path


@pytest.mark.parametrize(
    ("folders", "step_ms", "collectives"),
    [(["param/dlrm_pytorch_et", "param/dlrm_kineto"], 14.5, 8), (["astra-sim/megatron-tp8"], 603, 85)],
)
def test_the_eight_rank_pairs_link(data, folders, step_ms, collectives):
    twin = read_inputs([data / "traces" / "public" / folder for folder in folders])
    assert (twin.origin, len(twin.ranks)) == ("linked_traces", 8)
    assert twin.rank().typical_step.step_ms == pytest.approx(step_ms, rel=0.01)
    for rank in twin.ranks:
        [step] = rank.steps
        assert (step.kernels.op != NONE).all()
        # The others were launched before the trace began, so they run before the first of ours on their stream.
        for stream in set(rank.outside_kernels.stream) & set(step.kernels.stream):
            outside, inside = (
                kernels.start_us[kernels.stream == stream] for kernels in (rank.outside_kernels, step.kernels)
            )
            assert outside.max() <= inside.min()
        assert {group.ranks for group in rank.groups} - {(rank.rank,)} == {tuple(range(8))}
    assert (
        sum(bool(re.match("c10d::(?!wait)", name)) for name in names(twin.rank().typical_step)) == collectives
    )


def test_a_linked_trace_equals_its_parts(data):
    folder = data / "traces" / "public"
    linked = step_of(folder / "astra-sim/et_plus/dlrm_eg_0_plus.json.gz")
    assert sorted(names(linked)) == sorted(names(step_of(folder / "param/dlrm_pytorch_et/dlrm_eg_0.json.gz")))
    backward = names(linked).index("torch::autograd::CppNode<SplitLookupFunction_adagrad_Op>")
    assert backward in linked.kernels.op


def test_a_list_that_was_cut_is_unknown(data):
    [op] = step_of(data / "traces/awkward/longlist_et.json").program
    assert Unknown("int[]") in op.call.args or len(op.inputs) > 4096


def test_chakra_files_from_other_tools(data):
    folder = data / "traces" / "public"
    converted = step_of(folder / "chakra/chakra.0.et.gz")
    assert names(converted).count("aten::conv2d") == 53
    assert (converted.kernels.op != NONE).mean() > 0.99
    gathered = read_inputs(folder / "astra-sim/microbenchmarks/all_gather")
    collective = gathered.rank(3).typical_step.program[0].call.collective
    assert (collective.kind, collective.input_bytes, collective.output_bytes) == (
        "all_gather",
        1 << 20,
        4 << 20,
    )
    ring = read_inputs(folder / "astra-sim/custom_ring_allreduce_8npus_1MB").rank(1).typical_step.program
    assert {(op.call.name, op.call.collective.peer) for op in ring if op.call.collective} == {
        ("c10d::send", 2),
        ("c10d::recv", 0),
    }
