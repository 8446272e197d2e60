"""Finding a model's config: in a file, in a folder, or on the Hugging Face hub."""

import os
import re
from pathlib import Path

from torchtwin.errors import InputError, first_line
from torchtwin.files import PathLike
from torchtwin.files.json_objects import read_json_object
from torchtwin.models.description import Model
from torchtwin.models.reading import parse_model

_HUB_NAME = re.compile(r"(?:https://huggingface\.co/)?((?:\w[\w.-]*/)?\w[\w.-]*?)(?<!\.json)/?")


def read_model(path: PathLike, name: str | None = None) -> Model:
    """`name` is what errors call a config that came from the hub."""
    source = name if name and not os.path.exists(name) else os.fspath(path)  # noqa: PTH110 (this never raises)
    return parse_model(read_json_object(path, "a model's config.json"), source)


def config_path(source: PathLike) -> Path:
    """What exists here comes before a name on the hub, of which only the config is fetched."""
    if os.path.isdir(source):  # noqa: PTH112
        return Path(source, "config.json")
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    # A mistyped path into a folder of the user's is not sent anywhere.
    if not name or os.path.lexists(name[1].partition("/")[0]):
        return Path(source)
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name[1], "config.json"))
    except errors.GatedRepoError:
        raise InputError(
            f"{name[1]} is gated. Accept its terms on the Hugging Face hub and run `hf auth login`, or give a copy "
            "of its config.json."
        ) from None
    except (OSError, ValueError, errors.EntryNotFoundError) as error:
        raise InputError(
            f"there is no file or folder {source}, and no config.json of that name could be had from the Hugging "
            f"Face hub ({first_line(error)}). Check the name, or give the config's path."
        ) from None
