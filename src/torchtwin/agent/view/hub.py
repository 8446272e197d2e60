"""Holding back uploads to the Hugging Face hub. Its one switch, HF_HUB_OFFLINE, would stop downloads too."""

import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torchtwin.patches import Function

_CHANGES = re.compile(
    r"(create|upload|preupload|delete|update|move|copy|batch|sync|super_squash|permanently)_"
)


def hold_back_uploads(hf_api: Any, note: Callable[[str], None]) -> None:
    def skipping(name: str) -> Function:
        def skipped(*args: Any, **kwargs: Any) -> Any:
            repository = kwargs.get("repo_id") or next(
                (arg for arg in args if isinstance(arg, str)), "unnamed"
            )
            note(url := f"{hf_api.api.endpoint}/{repository}")
            done = Future[Any]()
            is_repository = name == "create_repo"
            done.set_result(
                hf_api.RepoUrl(url) if is_repository else hf_api.CommitInfo(f"{url}/commit/0", "", "", "0")
            )
            return done if kwargs.get("run_as_future") else done.result()

        return skipped

    for owner in (hf_api.HfApi, hf_api):
        for name in filter(_CHANGES.match, vars(hf_api.HfApi).keys() & vars(owner).keys()):
            setattr(owner, name, skipping(name))
