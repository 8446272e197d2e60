"""One step of one rank, made ready to run on this machine."""

from collections.abc import Callable
from statistics import median
from traceback import extract_tb
from typing import Any

import torch

from torchtwin import progress
from torchtwin.errors import Notice, first_line
from torchtwin.replayer.codegen import Code, write_code
from torchtwin.replayer.host_work import host_units
from torchtwin.replayer.machine import check_room
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.rehearsal import rehearse
from torchtwin.replayer.runtime import host, operators
from torchtwin.replayer.runtime.timing import Benchmark
from torchtwin.replayer.runtime.workspace import Workspace
from torchtwin.replayer.stage import RUNTIME
from torchtwin.torch_private.autograd import compile_error
from torchtwin.twin import Environment, Step, lifetimes
from torchtwin.twin.builder import without_collector
from torchtwin.twin.page_faults import usual_page_faults
from torchtwin.twin.passes import recast, with_plain_lookups

_FILE_NAME = "<replay>"
_MOST_PAGE_FAULTS = 1 << 24


class Replica:
    def __init__(
        self, step: Step, environment: Environment, options: ReplayOptions, device: str, *, communicate: bool
    ) -> None:
        self.step, self.device, self._options = recast(step, options.dtypes), device, options
        self._program = with_plain_lookups(self.step.program)
        self._lives = lifetimes(self._program)
        self.memory_bytes = check_room(self._lives, device)
        self._units = host_units(self.step, environment, wanted=options.host)
        with without_collector():
            self.script = rehearse(self._program, self._lives, device, options, communicate=communicate)
        self._units_spent = 0
        self.page_faults = min(usual_page_faults(self.step, environment, self._lives), _MOST_PAGE_FAULTS)

    def code(self, suffix: str = "") -> Code:
        program = self._program
        compiled = self._options.compile and not any(call.loops for call in program.calls)
        with without_collector():
            return write_code(self.script, program, self._lives, self._units, compile=compiled, suffix=suffix)

    def benchmark(self, network: Any = None) -> Benchmark:
        code, names = self.code(), dict(RUNTIME)
        self._units_spent = code.host_units
        if code.compiled:
            names["operator"] = operators.traceable_operator
        # One at a time: Python needs far more memory to compile a huge module than its functions apart.
        with without_collector():
            for count, definition in enumerate(code.definitions):
                progress.report("compiling the replay", count, len(code.definitions))
                exec(compile(definition, _FILE_NAME, "exec"), names)
        for name in code.compiled:
            names[name] = self._compiled(names[name])
        workspace = Workspace(self.device)
        workspace.network = network
        return Benchmark(names["make_inputs"], names["step"], workspace, self.page_faults)

    def function_that_raised(self, error: BaseException) -> str | None:
        """The operator or function of the benchmark that an error came out of, if it came out of one."""
        frames = [frame for frame in extract_tb(error.__traceback__) if frame.filename == _FILE_NAME]
        if not frames:
            return None
        name, number = frames[-1].name, frames[-1].lineno or 1
        text = next(each for each in self.code().definitions if each.startswith(f"def {name}("))
        called = text.splitlines()[number - 1].partition("(")[0].split()[-1]
        return str(self.script.functions[called].args[0]) if called in self.script.functions else name

    def host_ms(self) -> float:
        """What the last benchmark's host work takes on this machine, just now."""
        return self._units_spent * median(host.unit_us() for _ in range(9)) / 1000

    def _compiled(self, function: Callable[[Workspace], None]) -> Callable[[Workspace], None]:
        chosen = torch.compile(function, dynamic=False)

        def run(workspace: Workspace) -> None:
            nonlocal chosen
            try:
                chosen(workspace)
            except compile_error() as error:
                self.script.warnings.append(
                    Notice(
                        "not-compiled",
                        f"{function.__name__} would not compile, and ran eagerly: {first_line(error)}",
                    )
                )
                chosen = function
                function(workspace)

        return run
