"""`replay --each-op`."""

import torch

import torchtwin


def test_each_op_has_one_row_for_each_distinct_call_that_does_work(tmp_path, cli):
    twin, small, large = tmp_path / "job.twin", torch.ones(8, 8), torch.ones(256, 256)
    with torchtwin.record(twin):
        for _ in range(3):
            small @ small
        (large @ large).t()
    rows = cli.json("replay", twin, "--each-op", "--iterations", 1)["each_op"]
    by_flops = {row["flops"]: row for row in rows}
    assert [row["op"] for row in rows] == ["aten::mm"] * 2
    assert {flops: row["count"] for flops, row in by_flops.items()} == {2 * 8**3: 3, 2 * 256**3: 1}
    assert by_flops[2 * 256**3]["moved_bytes"] == 3 * 4 * 256**2
    assert all(row["time_us"] > 0 for row in rows)
    totals = [row["time_us"] * row["count"] for row in rows]
    assert totals == sorted(totals, reverse=True)
