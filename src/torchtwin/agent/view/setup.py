"""Laying a private view out before a job, and reading what it held back afterwards."""

import getpass
import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from torchtwin.agent.plan import View
from torchtwin.agent.view.paths import Paths, mode_of

_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_ASSETS_CACHE",
    "HF_XET_CACHE",
    "TRANSFORMERS_CACHE",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "CUDA_CACHE_PATH",
)
_CACHES_AT_HOME = (".cache", ".triton", ".nv")
_INSIDE_CACHES = ("huggingface", "torch", "torch_extensions", "hub", "xet", "modules", "datasets", "assets")
_HOMES = ("HF_HOME", "TORCH_HOME")
_ALSO_AT_HOMES = ("token", "stored_tokens", "accelerate", "evaluate", "metrics", "kernels")
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "CLEARML_OFFLINE_MODE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def lay_out(folder: Path, allow_writes: Iterable[str], environment: dict[str, str], cwd: Path) -> View:
    """It also adds to `environment` what the job must be told."""
    for name in ("files", "tmp"):
        (folder / name).mkdir()
    for name, content in (("journal", b""), ("journal-size", bytes(8)), ("log", b"")):
        (folder / name).write_bytes(content)
    temporary = os.path.realpath(environment.get("TMPDIR") or tempfile.gettempdir())
    with suppress(KeyError, OSError):  # Inductor's own default, which it would derive from our TMPDIR
        environment.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{temporary}/torchinductor_{getpass.getuser()}")
    caches = _caches(environment, cwd)
    shared_memory = [path.name for path in Path("/dev/shm").glob("*")]
    view = View(temporary, [*map(os.path.realpath, allow_writes), *caches], shared_memory)
    if not Paths(str(folder), *view).is_real(temporary):
        # Sockets, and programs that are built and then run, need a folder that is really there.
        environment["TORCHTWIN_TMPDIR"] = environment.get("TMPDIR", "")
        environment["TMPDIR"] = str(folder / "tmp")
    environment |= _TRACKERS_OFF | {"PYTHONDONTWRITEBYTECODE": "1"}
    if not environment.get("MLFLOW_TRACKING_URI", "file:").startswith(("file:", "sqlite:", "/", ".")):
        environment["MLFLOW_TRACKING_URI"] = f"sqlite:///{folder}/mlflow.db"
    return view


def held_back(folder: Path, view: View) -> list[str]:
    """The paths that the script made, changed or removed, less what lies inside another of them."""
    paths = Paths(str(folder), *view)
    names = dict.fromkeys(os.fsdecode((folder / "log").read_bytes()).split("\0")[:-1])
    outermost = (name for name in names if names.keys().isdisjoint(map(str, Path(name).parents)))
    return [name for name in outermost if mode_of(name) or mode_of(paths.find(name, follow=False))]


def _caches(environment: Mapping[str, str], cwd: Path) -> list[str]:
    home = Path(environment.get("HOME") or Path.home())
    named = [os.path.expanduser(environment[name]) for name in _CACHE_VARIABLES if environment.get(name)]
    named += [str(home / name) for name in _CACHES_AT_HOME]
    caches: list[Path] = []
    for cache in (Path(cwd, each).resolve() for each in named):
        # People point these at a whole scratch disk, or at the project itself.
        holds_work = cwd.resolve().is_relative_to(cache) or home.is_relative_to(cache)
        if any(Path(cwd, environment[name]).resolve() == cache for name in _HOMES if environment.get(name)):
            holds_work |= any(
                path.name not in _INSIDE_CACHES + _ALSO_AT_HOMES for path in cache.glob("[!.]*")
            )
        inner = [cache / name for name in _INSIDE_CACHES if not cwd.resolve().is_relative_to(cache / name)]
        caches += inner if holds_work else [cache]
    return list(map(str, caches))
