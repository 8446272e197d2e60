"""One step of one rank, made ready to run on this machine."""

from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from torchtwin import progress
from torchtwin.replayer.codegen import Code, write_code
from torchtwin.replayer.host_work import host_units
from torchtwin.replayer.machine import check_memory, memory_needed
from torchtwin.replayer.options import ReplayOptions
from torchtwin.replayer.rehearsal import rehearse
from torchtwin.replayer.stage import RUNTIME
from torchtwin.standalone import host, operators
from torchtwin.standalone.timing import Benchmark
from torchtwin.standalone.workspace import Workspace
from torchtwin.twin.lifetimes import lifetimes, main_device
from torchtwin.twin.model import Environment, Step
from torchtwin.twin.operators.table_lookups import with_plain_lookups
from torchtwin.twin.retyping import retype


class Replica:
    def __init__(
        self, step: Step, environment: Environment, options: ReplayOptions, device: str, *, communicate: bool
    ) -> None:
        self.step, self.device, self._options = retype(step, options.dtypes), device, options
        self._program = with_plain_lookups(self.step.program)
        self._lives = lifetimes(self._program)
        self.memory_bytes = memory_needed(self._lives)
        check_memory(self.memory_bytes, device)
        self.script = rehearse(
            self._program, self._lives, device, communicate=communicate, torch_only=options.torch_only
        )
        self._units = host_units(self.step, environment)
        self._units_spent = 0
        self.page_faults = (step.page_faults or 0) if main_device(step.program) == "cpu" else 0

    def code(self, suffix: str = "") -> Code:
        program, compiled = self._program, self._options.compile
        return write_code(self.script, program, self._lives, self._units, compile=compiled, suffix=suffix)

    def benchmark(self, network: Any = None) -> Benchmark:
        code, names = self.code(), dict(RUNTIME)
        self._units_spent = code.host_units if self._options.host else 0
        if code.compiled:
            names["operator"] = operators.traceable_operator
        # One at a time: Python needs far more memory to compile a huge module than its functions apart.
        for count, definition in enumerate(code.definitions):
            progress.report("compiling the replay", count, len(code.definitions))
            exec(compile(definition, "<replay>", "exec"), names)
        for name in code.compiled:
            names[name] = self._compiled(names[name])
        workspace = Workspace(self.device)
        workspace.set_host_work(self._options.host)
        workspace.network = network
        return Benchmark(names["make_inputs"], names["step"], workspace, self.page_faults)

    def host_ms(self) -> float:
        """What the last benchmark's host work takes on this machine, just now."""
        return self._units_spent * median(host.unit_us() for _ in range(9)) / 1000

    def _compiled(self, function: Callable[[Workspace], None]) -> Callable[[Workspace], None]:
        chosen = torch.compile(function, dynamic=False)

        def run(workspace: Workspace) -> None:
            nonlocal chosen
            try:
                chosen(workspace)
            except torch._dynamo.exc.TorchDynamoException as error:
                cause = str(error).strip().partition("\n")[0]
                self.script.warnings.append(
                    f"{function.__name__} would not compile, and ran eagerly: {cause}"
                )
                chosen = function
                function(workspace)

        return run
