"""What the agent does as Python starts. Until torch is imported, it needs only the standard library."""

import builtins
import importlib.util
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchtwin.agent.plan import JOB_VARIABLE, UNSUPERVISED_VARIABLE, Plan, View
from torchtwin.agent.view import python_reads
from torchtwin.agent.view.paths import Paths
from torchtwin.patches import Function, Patches

_folder = Path(os.environ[JOB_VARIABLE])
plan = Plan.load(_folder)
_plugins: list[Any] = []


def start() -> None:
    patches = Patches()
    if plan.view:
        _enter_view(plan.view, patches)
    python_reads.stand_in("input", _asking_once, builtins)
    sys.excepthook = _report_failure
    if plan.early:
        with suppress(ImportError):  # as in `_tell`
            link = _link()
            pkgutil.resolve_name(plan.early)(link)
    if plan.plugin:
        patches.when_imported("torch", _start_plugin)


def _enter_view(view: View, patches: Patches) -> None:
    if UNSUPERVISED_VARIABLE in os.environ:
        from torchtwin.agent.view import changes, python_writes

        python_reads.install(paths := changes.Changes(str(_folder), *view))
        python_writes.install(paths)
    else:
        python_reads.install(Paths(str(_folder), *view))
    if own := os.environ.get("TORCHTWIN_TMPDIR"):
        # Data is often staged under TMPDIR, and is quickest to read by its real path.
        os.environ["TMPDIR"] = own
        os.putenv("TMPDIR", _folder / "tmp")
        patches.when_imported("tempfile", lambda module: setattr(module, "tempdir", str(_folder / "tmp")))
    patches.when_imported("huggingface_hub.hf_api", _hold_back_uploads)


def _hold_back_uploads(hf_api: Any) -> None:
    from torchtwin.agent.view.hub import hold_back_uploads

    hold_back_uploads(hf_api, lambda url: _tell("upload", url))


def _start_plugin(_: object) -> None:
    try:
        _link().send("started")
        plugin = pkgutil.resolve_name(plan.plugin or "")
    except ImportError as error:
        sys.exit(f"error: {sys.executable} cannot load torchtwin ({error}). Install it beside your PyTorch.")
    _plugins.append(plugin(_link(), plan))


def _asking_once(ask: Function) -> Function:
    """Most commands start the script several times."""

    def asked(prompt: object = "", /) -> Any:
        if earlier := plan.answers.get(str(prompt)):
            print(f"{prompt}{earlier[0]}")
            return earlier.pop(0)
        answer = ask(prompt)
        _tell("answer", (str(prompt), answer))
        return answer

    return asked


def _report_failure(kind: type[BaseException], error: BaseException, _: object) -> None:
    from torchtwin.agent.blame import is_our_fault

    for reason in filter(None, (plugin.explain(error) for plugin in _plugins)):
        _link().send_last("gave_up", reason)
    if is_our_fault(error):
        _tell("our_fault", "".join(traceback.format_exception(error)))
        return
    shown = each = traceback.TracebackException.from_exception(error)
    while each:
        each.stack[:] = [
            at for at in each.stack if not Path(at.filename).is_relative_to(Path(__file__).parents[1])
        ]
        each = each.__cause__ or each.__context__  # type: ignore[assignment]
    if not plan.quiet:
        sys.stderr.writelines(shown.format())
    if not kind.__module__.startswith("torch.distributed.elastic"):  # a launcher's word that a rank failed
        _tell("raised", "".join(shown.format()))


def _tell(kind: str, body: object) -> None:
    with suppress(ImportError, UnicodeError):  # a helper program in an environment of its own
        _link().send(kind, body)


def _link() -> Any:
    if importlib.util.find_spec("msgspec") is None and plan.python == list(sys.version_info[:2]):
        sys.path.append(plan.library)
    from torchtwin.agent.link import link_of_this_job

    return link_of_this_job()
