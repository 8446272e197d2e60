"""Record one step of a PyTorch job as a twin, and put the twin to work.

The names in `__all__` are the whole public interface. Each is imported when it is first used, so that reading a
twin never waits for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchtwin.errors import ScriptError, TorchtwinError
from torchtwin.version import __version__ as __version__

if TYPE_CHECKING:
    from torchtwin import results
    from torchtwin.api.calibrate_device import calibrate_device
    from torchtwin.api.calibrate_network import calibrate_network
    from torchtwin.api.capture import capture
    from torchtwin.api.collectives import collectives
    from torchtwin.api.compare import compare
    from torchtwin.api.convert import convert
    from torchtwin.api.demo import demo
    from torchtwin.api.diagnose import diagnose
    from torchtwin.api.doctor import doctor
    from torchtwin.api.emulate import emulate
    from torchtwin.api.estimate import estimate
    from torchtwin.api.fix import fix
    from torchtwin.api.fleet import fleet
    from torchtwin.api.generate import generate
    from torchtwin.api.plan import plan
    from torchtwin.api.record import Recording, record
    from torchtwin.api.replay import replay
    from torchtwin.api.report import report
    from torchtwin.api.serving import serving
    from torchtwin.api.show import show
    from torchtwin.api.targets import targets
    from torchtwin.api.verify import verify

__all__ = [
    "Recording",
    "ScriptError",
    "TorchtwinError",
    "calibrate_device",
    "calibrate_network",
    "capture",
    "collectives",
    "compare",
    "convert",
    "demo",
    "diagnose",
    "doctor",
    "emulate",
    "estimate",
    "fix",
    "fleet",
    "generate",
    "plan",
    "record",
    "replay",
    "report",
    "results",
    "serving",
    "show",
    "targets",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'torchtwin' has no attribute {name!r}")
        if name == "results":
            return import_module("torchtwin.results")
        return getattr(import_module(f"torchtwin.api.{'record' if name == 'Recording' else name}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
