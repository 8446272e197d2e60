import signal
import subprocess
import sys
import time
from functools import partial

import psutil
import pytest

import torchtwin
from tests.support import TRAINING, op_counts, replayed_whole, script

LOGGED_LOOP = """
log = open(sys.argv[1], "w")
try:
    for _ in range(int(sys.argv[2])):
        print("loss", loss := train_step())
        log.write(f"{loss}\\n")
finally:
    log.write("finally\\n")
"""


def test_capture_then_show_then_replay(cli, tmp_path):
    command, twin, log = script(tmp_path, TRAINING, LOGGED_LOOP), tmp_path / "my jöb.twin", tmp_path / "log"
    captured = cli.json("capture", "-o", twin, "--allow-writes", log, "--", *command, log, 10**9)
    lines = log.read_text().split()
    assert 99 <= len(lines) < 200 and "finally" not in lines
    shown = cli.json("show", twin)
    assert shown.items() <= captured.items()
    assert (shown["ranks"], shown["kernels"], shown["collectives"], shown["warnings"]) == (1, 0, 0, [])
    assert "aten::addmm" in cli("show", twin).stdout
    replayed = cli.json("replay", twin, "--iterations", 3)
    assert (replayed["ops_replayed"], replayed["time_coverage"], replayed["skipped"]) == (
        shown["ops"],
        1.0,
        [],
    )
    assert replayed["recorded_step_ms"] == shown["step_ms"] and replayed["host_ms"] > 0
    assert "--force" in cli.error("capture", "-o", twin, "--", *command, log, 9)


def test_losses_are_the_same_as_without_capture(cli, tmp_path):
    command = script(tmp_path, TRAINING, LOGGED_LOOP)
    subprocess.run([*command, tmp_path / "plain", "60"], check=True, capture_output=True)
    cli("capture", "-o", tmp_path / "job.twin", "--keep-running", "--", *command, tmp_path / "watched", 60)
    assert (tmp_path / "watched").read_text() == (tmp_path / "plain").read_text()


def test_a_crash_shows_the_scripts_own_traceback(cli, tmp_path):
    command = script(tmp_path, TRAINING, "train_step(), train_step()\nmodel(torch.ones(3))")
    message = cli("capture", "-o", tmp_path / "job.twin", "--", *command, status=2).stderr
    assert "model(torch.ones(3))" in message and "cannot be multiplied" in message
    assert message.count("Traceback") == 1 and "exit status 1" in message
    assert not (tmp_path / "job.twin").exists()


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("print('hello')", "without importing torch"),
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(2))", "Linear (1×)"),
        (
            TRAINING + "train_step(), train_step()",
            "after 2 whole steps (each an optimizer step), but 3 are needed",
        ),
    ],
    ids=["no torch", "no step", "too few"],
)
def test_no_step_gets_advice(cli, tmp_path, source, advice):
    assert advice in cli.error("capture", "-o", tmp_path / "job.twin", "--", *script(tmp_path, source))


def test_mistakes_on_the_command_line(cli, tmp_path):
    assert "after `--`" in cli.error("capture", "-o", tmp_path / "a.twin", "python", "train.py")
    assert "Put `python` before it" in cli.error("capture", "-o", tmp_path / "a.twin", "--", "train.py")
    assert "does not exist" in cli.error("capture", "-o", tmp_path / "no/a.twin", "--", "python")
    assert "absent.twin" in cli.error("replay", tmp_path / "absent.twin")


LOADER = """
import os
class Items(torch.utils.data.Dataset):
    __len__ = lambda self: 6
    def __getitem__(self, index):
        open(os.path.join(sys.argv[1], f"{os.getpid()}.pid"), "w").close()
        return torch.randn(8)
loader = torch.utils.data.DataLoader(Items(), batch_size=2, num_workers=2)
while True:
    for batch in loader:
        model(batch).sum().backward()
        if len(sys.argv) == 2:
            optimizer.step()
"""


def living_workers(folder):
    processes = [int(path.stem) for path in folder.glob("*.pid")]
    assert processes
    return [pid for pid in processes if psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie"]


def test_loader_workers_started_in_the_recorded_step(cli, tmp_path):
    cli(
        "capture",
        "-o",
        tmp_path / "job.twin",
        "--skip",
        3,
        "--allow-writes",
        tmp_path,
        "--",
        *script(tmp_path, TRAINING, LOADER),
        tmp_path,
    )
    assert not living_workers(tmp_path)
    replayed_whole(tmp_path / "job.twin")


def test_ctrl_c_leaves_no_file_and_no_process(tmp_path):
    command = [*script(tmp_path, TRAINING, LOADER), tmp_path, "never steps"]
    options = ["-o", tmp_path / "job.twin", "--allow-writes", tmp_path]
    capture = [sys.executable, "-m", "torchtwin", "capture", *options, "--", *command]
    # A shell starts background jobs with SIGINT ignored, and their children inherit that.
    as_on_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = subprocess.Popen(capture, stderr=subprocess.PIPE, text=True, preexec_fn=as_on_a_terminal)
    try:
        while not list(tmp_path.glob("*.pid")) and process.poll() is None:
            time.sleep(0.1)
        family = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and "Traceback" not in process.stderr.read()
    finally:
        process.terminate()
    assert not living_workers(tmp_path) and not family[0].is_running()
    assert not list(tmp_path.glob("*twin*"))


def test_a_compiled_checkpoint_shows_what_it_runs_again_and_draws_the_same_numbers(cli, tmp_path):
    loop = """
    from torch.nn import functional
    from torch.utils.checkpoint import checkpoint

    def block(x):
        return functional.dropout(x, 0.5).exp(), functional.scaled_dot_product_attention(x, x, x).sin()

    run = torch.compile(lambda x: checkpoint(block, x, use_reentrant=False), backend="aot_eager")
    x = torch.nn.Parameter(torch.ones(2, 4, 64, 32))
    optimizer = torch.optim.SGD([x], lr=0)
    for _ in range(100):
        dropped, attended = run(x)
        (dropped.sum() + 0 * attended.sum()).backward()
        assert torch.equal(x.grad == 0, dropped == 1), "the second run must drop what the first did"
        optimizer.step()
        optimizer.zero_grad()
    """
    twin = tmp_path / "job.twin"
    cli.json("capture", "-o", twin, "--keep-running", "--", *script(tmp_path, "import torch", loop))
    counts = op_counts(twin)
    assert counts["aten::native_dropout"] == counts["aten::_scaled_dot_product_flash_attention_for_cpu"] == 2
    assert not replayed_whole(twin).substituted


def test_a_compiled_job_keeps_its_kernels_and_they_are_compiled_again(cli, tmp_path):
    loop = """
    model, x = torch.nn.Linear(256, 256), torch.randn(512, 256)
    model.register_forward_pre_hook(lambda *_: None)  # Dynamo then traces all of its call.

    @torch.compile(fullgraph=True)
    def predict(x):
        return (model(x).sin() * x).cos().sum(1)

    with torch.no_grad():
        for _ in range(200):
            predict(x)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1, "watching must not compile it again"
    """
    twin = tmp_path / "job.twin"
    result = cli.json("capture", "-o", twin, "--keep-running", "--", *script(tmp_path, "import torch", loop))
    assert not {"recorded-eagerly", "untypical-step", "slowed-by-view"} & {*result["warning_codes"]}
    assert op_counts(twin) == {"aten::addmm": 1, "aten::empty_strided": 2, "inductor::kernel": 1}
    replayed = replayed_whole(twin)
    assert not replayed.substituted and "not-compiled" not in replayed.warning_codes
    torchtwin.generate(twin, tmp_path / "out", seconds=0)
    assert "= generated(" in (tmp_path / "out/benchmark.py").read_text()


def test_custom_operators_replay_once_they_are_imported(cli, tmp_path):
    operators = """
    import torch
    @torch.library.custom_op("mine::shift", mutates_args=())
    def shift(x: torch.Tensor, *, by: float) -> torch.Tensor:
        return x + by
    shift.register_autograd(lambda context, grad: grad)
    """
    script(tmp_path, operators, name="my_operators.py")
    loop = "from my_operators import shift\nmodel[1].forward = lambda x: shift(x, by=2.0)\nwhile True: train_step()"
    cli("capture", "-o", tmp_path / "job.twin", "--", *script(tmp_path, TRAINING, loop))
    without = cli.json("replay", tmp_path / "job.twin", "--iterations", 1)
    assert [note["op"] for note in without["skipped"]] == ["mine::shift"] and without["time_coverage"] < 1
    assert not cli.json("replay", "job.twin", "--import", "my_operators", "--iterations", 1, cwd=tmp_path)[
        "skipped"
    ]


def test_a_hugging_face_trainer(cli, tmp_path):
    source = f"""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64))
    data = [dict(input_ids=ids, labels=ids) for ids in torch.randint(64, (400, 8))]
    settings = TrainingArguments({str(tmp_path)!r}, per_device_train_batch_size=2, gradient_accumulation_steps=2)
    trainer = Trainer(model, settings, train_dataset=data, eval_dataset=data)
    trainer.evaluate()
    trainer.train()
    """
    result = cli.json("capture", "-o", tmp_path / "job.twin", "--", *script(tmp_path, source))
    assert result["step_rule"] == "an optimizer step"
    assert op_counts(tmp_path / "job.twin")["aten::nll_loss_backward"] == 2
    replayed_whole(tmp_path / "job.twin")


def test_lightning(cli, tmp_path):
    source = """
    import lightning, torch
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(8, 2)
        def training_step(self, batch, index):
            return self.layer(batch).square().mean()
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())
    lightning.Trainer(max_epochs=9, logger=False).fit(Model(), torch.utils.data.DataLoader(torch.randn(400, 8), 4))
    """
    result = cli.json("capture", "-o", "job.twin", "--", *script(tmp_path, source), cwd=tmp_path)
    with_flops = {phase["name"] for phase in result["by_phase"] if phase["flops"]}
    assert with_flops == {"forward", "backward"}
    replayed_whole(tmp_path / "job.twin")


def test_verify_compares_and_holds_a_threshold(cli, tmp_path):
    command = script(tmp_path, TRAINING, "for _ in range(400): train_step()")
    result = cli.json("verify", "--seconds", 0, "--max-error", 0, "--", *command, status=1)
    assert result["error_percent"] == pytest.approx((result["replay_ms"] / result["original_ms"] - 1) * 100)
    assert len(result["run_errors_percent"]) == 1
    assert "aten::addmm" in [
        each["op"] for each in result["operators"] if each["recorded_ms"] and each["replayed_ms"]
    ]
    assert result["noise_percent"] >= 0 and abs(result["memory_error_percent"]) < 10


def test_an_encoder_that_runs_less_often_than_a_step_is_pointed_out(tmp_path):
    source = """
    import torch
    encoder, decoder = torch.nn.Conv1d(4, 4, 1), torch.nn.Linear(4, 4)
    while True:
        state = encoder(torch.randn(4, 4))
        for _ in range(500):
            state = decoder(state)
    """
    result = torchtwin.capture(script(tmp_path, source), tmp_path / "job.twin")
    assert any("--step-on Conv1d" in warning for warning in result.warnings)
