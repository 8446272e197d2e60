"""`capture`: record a step of an unchanged script."""

from torchtwin.agent.job import Command, command_words
from torchtwin.api.inputs import protects_inputs
from torchtwin.errors import ScriptError
from torchtwin.files import PathLike, check_output
from torchtwin.overview.exhibits import with_recording
from torchtwin.overview.totals import overview
from torchtwin.recorder.command import capture_command
from torchtwin.recorder.fake.command import capture_on_fake_device
from torchtwin.recorder.protocol import capture_settings
from torchtwin.results.show import CaptureResult
from torchtwin.twin import file


@protects_inputs
def capture(
    command: Command,
    output: PathLike,
    *,
    skip: int | None = None,
    steps: int = 1,
    step_on: str | None = None,
    fake: bool = False,
    world_size: int | None = None,
    keep_running: bool = False,
    force: bool = False,
) -> CaptureResult:
    """Run `command`, record `steps` steps after `skip` of warm-up (2 by default), and save them as a twin.

    The command is stopped once that is done, unless `keep_running` is set. With `fake`, a CUDA script runs with
    no GPU and no memory for its tensors. `world_size` implies that, and records a job of so many ranks.
    """
    check_output(output, force=force, keep=command_words(command))
    settings = capture_settings(skip, steps, step_on, keep_running)
    if fake or world_size is not None:
        captured = capture_on_fake_device(command, settings, world_size)
    else:
        captured = capture_command(command, settings)
    file.save(captured.twin, output, force=force)
    if captured.late_failure:
        raise ScriptError(f"{captured.late_failure} The twin had been recorded by then, and is in {output}.")
    result = CaptureResult(**overview(captured.twin), output=str(output), step_rule=captured.step_rule)
    return with_recording(result, captured.twin)
