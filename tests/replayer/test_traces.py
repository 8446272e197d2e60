"""Traces from the field replay on a CPU."""

import pytest
import torch

import torchtwin
from tests.formats.recording import record
from torchtwin.formats.inputs import read_inputs
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.single import prepared

DLRM = [
    "public/param/dlrm_pytorch_et/dlrm_eg_0.json.gz",
    "public/param/dlrm_kineto/worker0_step_12.1694128201545.pt.trace.json.gz",
]


def replay(data, names, **options):
    return torchtwin.replay([data / "traces" / name for name in names], iterations=1, **options)


@pytest.mark.parametrize("model", ["mlp", "resnet", "gpt2", "gpt2_foreach", "dlrm", "dlrm_sparse"])
def test_cpu_pairs(data, model):
    result = replay(data, [f"cpu/{model}_et.json.gz", f"cpu/{model}_kineto.json.gz"], host=False)
    assert (result.ops_replayed, result.time_coverage) == (result.ops_total, 1.0)


def test_a_profiler_trace_alone_from_an_h100(data):
    result = replay(
        data, ["public/tracelens/h100/gaunernst_bert-small-uncased__1016001.json.gz"], dtypes={"bf16": "fp32"}
    )
    assert (result.ops_replayed, result.time_coverage) == (result.ops_total, 1.0)
    assert [(note.op, note.count) for note in result.substituted] == [
        ("aten::_scaled_dot_product_flash_attention", 4)
    ]
    assert any("inferred" in warning for warning in result.warnings)


def test_compute_replays_beside_collectives_that_are_left_out(data):
    result = replay(data, ["cpu/ddp/et-0.json.gz", "cpu/ddp/kineto-0.json.gz"])
    assert {note.op.partition("::")[0] for note in result.skipped} == {"c10d"}
    assert result.time_coverage < result.compute_time_coverage == 1.0


def test_dlrm_with_its_embedding_backward_among_emulated_ranks(data, tmp_path):
    cluster = tmp_path / "cluster.toml"
    link = 'bandwidth = "1 Gbit/s"\nlatency = "10 us"\n'
    cluster.write_text(f"gpus_per_node = 8\n[intra_node]\n{link}[inter_node]\n{link}")
    result = replay(data, DLRM, cluster=cluster)
    assert (result.ops_replayed, result.provenance) == (result.ops_total, "emulated")
    assert sum("SplitLookupFunction" in note.op for note in result.substituted) == 2
    assert result.exposed_communication_ms > 0


def test_a_trace_with_no_shapes_says_how_to_record_them(data):
    with pytest.raises(torchtwin.TorchtwinError, match="record_shapes=True"):
        replay(data, ["public/hta/critical_path/alexnet"])


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_trace_of_sparse_updates_replays_whichever_rows_collide(tmp_path):
    table = torch.nn.Embedding(400_000, 48, sparse=True)
    optimizer = torch.optim.Adagrad(table.parameters())

    def step():
        optimizer.zero_grad()
        (table(torch.arange(1000)).sum() + table(torch.arange(1000, 2400)).sum()).backward()
        optimizer.step()

    twin = read_inputs(record(tmp_path, step))
    with prepared(twin.ranks[0].typical_step, twin.environment, ReplayOptions(host=False)) as replica:
        benchmark = replica.benchmark()
        for _ in range(300):
            benchmark.workspace.next_batch()
            benchmark.step()
        statements = replica.script.statements
        indices = {each.targets for each in statements if each.expression.function.startswith("indices")}
        sparse = [each.expression for each in statements if each.expression.function.startswith("sparse_coo")]
        assert any(each.args[3] in indices for each in sparse)
