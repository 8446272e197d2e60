"""`capture --fake`, as a user runs it."""

import pytest

from benchmarks.fake import agreement
from tests.support import script
from torchtwin.twin import file

SAVING = """
import os, shutil, torch
from safetensors.torch import save_file
from torch.utils.data import DataLoader

def work(rank):
    torch.distributed.init_process_group("nccl", rank=rank, world_size=4)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8).to(rank), device_ids=[rank])
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in enumerate(DataLoader(torch.randn(64, 8), 4, num_workers=1, pin_memory=True)):
        loss = model(batch.to(rank)).sum()
        loss.backward()
        optimizer.step()
        print(loss, loss.item())
        torch.save(model.state_dict(), "direct.pt")
        model.load_state_dict(torch.load("direct.pt"))
        with open("opened", "wb") as opened:
            torch.save(model.state_dict(), opened)
        torch.save(model.state_dict(), "draft")
        os.replace("draft", "replaced.pt")
        shutil.rmtree("old" if step == 0 else f"new-{step - 1}")
        os.makedirs(f"new-{step}")
        save_file(model.state_dict(), f"new-{step}/model.safetensors")
        with open(f"new-{step}/config.json", "w") as opened:
            opened.write("{}")

torch.multiprocessing.spawn(work, nprocs=4)
"""


def test_a_spawned_job_that_saves_checkpoints(cli, tmp_path):
    kept = ["direct.pt", "opened", "replaced.pt", "old/model.pt"]
    (tmp_path / "old").mkdir()
    for name in kept:
        (tmp_path / name).write_text("precious")
    result = cli.json(
        "capture",
        "--fake",
        "-o",
        "job.twin",
        "--allow-writes",
        "direct.pt",
        "--",
        *script(tmp_path, SAVING),
        cwd=tmp_path,
    )
    assert (result["ranks"], result["collectives"], result["step_ms"]) == (4, 1, None)
    assert file.load(tmp_path / "job.twin").origin == "fake"
    assert any("train.py:14: the script reads numbers" in warning for warning in result["warnings"])
    assert [(tmp_path / name).read_text() for name in kept] == ["precious"] * 4
    left = {path.name for path in tmp_path.iterdir()}
    assert left == {"direct.pt", "opened", "replaced.pt", "old", "job.twin", "train.py"}


def test_what_the_device_lacks_is_named_with_its_line(cli, tmp_path):
    source = """\
        import torch
        torch.library.define("mine::fused", "(Tensor x) -> Tensor")
        torch.ops.mine.fused(torch.ones(2).cuda())
    """
    message = cli.error("capture", "--fake", "-o", tmp_path / "job.twin", "--", *script(tmp_path, source))
    assert "train.py:3: mine::fused has no rule" in message
    assert not (tmp_path / "job.twin").exists()


def test_it_agrees_with_a_real_capture():
    real, fake = (agreement.captured("fsdp", 2, fake=fake) for fake in (False, True))
    assert real[0].flops and real[0].collectives
    assert [facts[:2] for facts in fake] == [facts[:2] for facts in real]
    assert fake[1].peak_bytes == pytest.approx(real[1].peak_bytes, rel=0.02)
