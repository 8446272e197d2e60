"""Fetching only the headers of checkpoints from the Hugging Face hub. They are kept apart from the user's cache."""

import importlib
import io
import os
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

from torchtwin.fake_cuda.weights.headers import REMOTE, header_in
from torchtwin.patches import Function, Patches

_PICKLED = (".bin", ".pt", ".pth", ".ckpt")
_OTHER_FRAMEWORKS = ["*.h5", "*.msgpack", "*.ot", "*.tflite", "*.mlmodel"]
_SMALL_BYTES = 2**24
"""A file up to this size is simply downloaded."""
_BLOCK_BYTES = 2**17
_TIMEOUT_S = 60


class Hub:
    def __init__(self, folder: Path, is_real: Callable[[str], bool]) -> None:
        """`folder` is ours. `is_real` says whether what is written at a path would outlast the run."""
        self._folder, self._is_real = folder, is_real
        self._headers: dict[tuple[str, str], Path] = {}
        """By repository and file."""

    def install(self, patches: Patches) -> None:
        def for_files(module: Any) -> None:
            self._cached = module.try_to_load_from_cache
            patches.wrap_everywhere(module, "hf_hub_download", self._downloading)
            patches.wrap_everywhere(module, "try_to_load_from_cache", self._looking_up)

        patches.when_imported("huggingface_hub.file_download", for_files)
        patches.when_imported(
            "huggingface_hub._snapshot_download",
            lambda module: patches.wrap_everywhere(module, "snapshot_download", self._downloading_all),
        )
        # transformers would ask a service to convert a repository's pickles, and then download the result.
        patches.set_variables({"DISABLE_SAFETENSORS_CONVERSION": "1"})

    def _downloading(self, download: Function) -> Function:
        def downloaded(repo_id: str, filename: str, **options: Any) -> Any:
            name = "/".join(filter(None, (options.get("subfolder"), filename)))
            is_weights = name.endswith((".safetensors", *_PICKLED)) and _is_model(options)
            if not is_weights or options.get("local_files_only") or options.get("dry_run"):
                return download(repo_id, filename, **options)
            if isinstance(
                self._cached(repo_id, name, options.get("cache_dir"), options.get("revision")), str
            ):
                return download(
                    repo_id, filename, **options | {"local_files_only": True, "force_download": False}
                )
            return self._header(repo_id, name, options) or download(repo_id, filename, **options)

        return downloaded

    def _header(self, repo_id: str, name: str, options: dict[str, Any]) -> str | None:
        """None if the file is small, has no header, or cannot be reached: the hub's own code then knows best."""
        hub: Any = importlib.import_module("huggingface_hub")
        revision = getattr(options.get("revision"), "resolved", options.get("revision"))
        url = hub.hf_hub_url(repo_id, name, revision=revision, endpoint=options.get("endpoint"))
        try:
            found = hub.get_hf_file_metadata(url, token=options.get("token"), timeout=_TIMEOUT_S)
        except Exception:  # of whichever HTTP library the hub's release uses
            return None
        path = self._folder / repo_id / found.commit_hash / name
        if (found.size or 0) <= _SMALL_BYTES or not path.resolve().is_relative_to(self._folder.resolve()):
            return None
        remote = _RemoteFile(hub, url, found.size, options.get("token"))
        file: Any = io.BufferedReader(remote, _BLOCK_BYTES)
        if (header := (header_in if name.endswith(".safetensors") else _without_records)(file)) is None:
            return None
        self._headers[repo_id, name] = path
        places = [path]
        if (local := options.get("local_dir")) and not self._is_real(os.fspath(local)):
            places.append(Path(local, name).absolute())
        for place in places:
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(header)
            REMOTE[str(place)] = remote.fetch
        return str(places[-1])

    def _looking_up(self, look_up: Function) -> Function:
        def found(repo_id: str, filename: str, *args: Any, **options: Any) -> Any:
            cached, header = (
                look_up(repo_id, filename, *args, **options),
                self._headers.get((repo_id, filename)),
            )
            return str(header) if cached is None and header else cached

        return found

    def _downloading_all(self, download: Function) -> Function:
        def downloaded(repo_id: str, **options: Any) -> Any:
            if not _is_model(options) or options.get("dry_run"):
                return download(repo_id, **options)
            ignored = options.get("ignore_patterns") or []
            options["ignore_patterns"] = [
                *([ignored] if isinstance(ignored, str) else ignored),
                *_OTHER_FRAMEWORKS,
            ]
            snapshot = download(repo_id, **options)
            if (
                options.get("local_dir")
                or not (ours := self._folder / repo_id / Path(snapshot).name).is_dir()
            ):
                return snapshot
            shutil.copytree(snapshot, ours, copy_function=_link, dirs_exist_ok=True)
            return str(ours)

        return downloaded


class _RemoteFile(io.RawIOBase):
    def __init__(self, hub: Any, url: str, size: int, token: Any) -> None:
        self._utils, self._url, self._size, self._token, self._at = hub.utils, url, size, token, 0

    def fetch(self, start: int, count: int) -> bytes:
        wanted = self._utils.build_hf_headers(token=self._token) | {
            "range": f"bytes={start}-{start + count - 1}"
        }
        response = self._utils.get_session().get(self._url, headers=wanted, timeout=_TIMEOUT_S)
        self._utils.hf_raise_for_status(response)
        return bytes(response.content[start * (response.status_code == 200) :][:count])

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._at)
        data = self.fetch(self._at, count) if count > 0 else b""
        buffer[: len(data)], self._at = data, self._at + len(data)
        return len(data)


def _without_records(file: BinaryIO) -> bytes | None:
    """What `torch.save` wrote, less its tensors' data. None for TorchScript, and for the format before PyTorch 1.6."""
    if not zipfile.is_zipfile(file):
        return None
    with zipfile.ZipFile(file) as whole, zipfile.ZipFile(kept := io.BytesIO(), "w") as outline:
        names = {name.partition("/")[2]: name for name in whole.namelist()}
        if "data.pkl" not in names or "constants.pkl" in names:
            return None
        for inner, name in names.items():
            outline.writestr(name, b"" if inner.startswith("data/") else whole.read(name))
    return kept.getvalue()


def _is_model(options: dict[str, Any]) -> bool:
    return options.get("repo_type") in (None, "model")


def _link(source: str, target: str) -> None:
    if not os.path.lexists(target):
        Path(target).symlink_to(source)
