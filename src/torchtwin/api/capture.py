"""`capture`: record a step of an unchanged script."""

from dataclasses import replace

from torchtwin.agent.script import AllowWrites, Command, Script
from torchtwin.api.arguments import at_least, listed
from torchtwin.api.busy import watching_load
from torchtwin.api.history import with_history
from torchtwin.api.inputs import protects_inputs
from torchtwin.api.summary import summary_fields
from torchtwin.errors import Notice, ScriptError, TorchtwinError
from torchtwin.files import PathLike, check_output
from torchtwin.hardware.gpus.files import load_target
from torchtwin.hardware.gpus.identity import Identity
from torchtwin.hardware.gpus.target import Gpu
from torchtwin.recorder.command import capture_command
from torchtwin.recorder.fake.command import capture_on_fake_device
from torchtwin.recorder.protocol import CaptureSettings
from torchtwin.results import CaptureResult
from torchtwin.results.step_view import StepView
from torchtwin.twin import Twin, file


@protects_inputs
def capture(
    command: Command,
    output: PathLike,
    *,
    skip: int | None = None,
    steps: int = 1,
    step_on: str | None = None,
    fake: bool = False,
    target: PathLike | None = None,
    world_size: int | None = None,
    keep_running: bool = False,
    allow_writes: AllowWrites = (),
    force: bool = False,
) -> CaptureResult:
    """Run `command`, record `steps` of the steps in which it spends its time, and save them as a twin.

    With `skip`, they are those after so many. The command is then stopped, and only what it wrote under
    `allow_writes` is kept. With `keep_running` it is the real run instead. With `fake`, a CUDA script runs with no
    GPU and no memory for its tensors. `world_size` implies that, and records a job of so many ranks.
    `target`, a name or a target file, implies it too, and is the GPU that the script sees.
    """
    at_least(1, steps=steps)
    fake = fake or world_size is not None or target is not None
    gpu = _identity(target)
    # A fake run's weights mean nothing, so it is never the real one.
    script = replace(Script.of(command, skip, step_on, allow_writes), private=fake or not keep_running)
    check_output(output, force=force, keep=[*script.words, *listed(target)])
    settings = CaptureSettings(steps, keep_running)
    with watching_load() as notices:
        twin, outcome, failure = (
            capture_on_fake_device(script, settings, world_size, gpu)
            if fake
            else capture_command(script, settings)
        )
    result = saved(twin, outcome.rule, outcome.explanation, outcome.is_notable, output, force)
    result.warnings += [] if fake else notices
    if failure and keep_running:
        raise ScriptError(f"{failure} The twin had been recorded by then, and is in {output}.")
    if failure:
        result.warnings.append(
            Notice("failed-afterwards", f"After its step had been recorded and timed, {failure}")
        )
    return with_history(result, script.history)


def _identity(target: PathLike | None) -> Identity:
    if target is None:
        return Identity()
    if not isinstance(gpu := load_target(target), Gpu):
        raise TorchtwinError(
            f"{gpu.name} is a CPU, and --target is the GPU that the script sees. Name a GPU."
        )
    return Identity.of(gpu)


def saved(
    twin: Twin, rule: str, explanation: str, is_notable: bool, output: PathLike, force: bool
) -> CaptureResult:
    twin = twin.noting(Notice("step-choice", explanation)) if is_notable else twin
    file.save(twin, output, force=force)
    result = CaptureResult(
        **summary_fields(twin), output=str(output), step_rule=rule, step_choice=explanation
    )
    return result.showing(StepView(twin))
