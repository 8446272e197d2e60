"""Libraries' loaders, when a model has a config and no checkpoint: its own shapes stand in for the checkpoint's."""

import copy
import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torchtwin.errors import Notice
from torchtwin.fake_cuda.notices import Notices
from torchtwin.fake_cuda.weights.headers import header_for, header_in, opening_headers, without_values
from torchtwin.fake_cuda.weights.hub import Hub
from torchtwin.patches import Function, Patches, returning

_CHECKPOINTS = ("*.safetensors", "*model*.bin")
_LARGEST_POINTER_BYTES = 1024


class _NoWeights(dict[str, Tensor]):
    """A state dict that leaves a model as it is."""


def load_without_weights(
    patches: Patches, notices: Notices, folder: Path, is_real: Callable[[str], bool]
) -> None:
    """`folder` is ours to write in. `is_real` says whether what is written at a path would outlast the run."""
    Hub(folder / "hub", is_real).install(patches)
    patches.when_imported(
        "safetensors", lambda module: patches.wrap_everywhere(module, "safe_open", opening_headers)
    )
    for name, module in list(
        sys.modules.items()
    ):  # `kernels` may have read its variable before that was set.
        if name.startswith("kernels.") and "_DISABLE_KERNEL_MAPPING" in vars(module):
            patches.set(module, "_DISABLE_KERNEL_MAPPING", True)
    loaders = _Loaders(patches, notices, folder / "no-weights.safetensors")
    for name, patch in {
        "transformers.modeling_utils": loaders.for_transformers,
        "diffusers.models.modeling_utils": loaders.for_diffusers,
        "peft.peft_model": loaders.for_peft,
        "timm.models._builder": loaders.for_timm,
        "torchvision.models._api": loaders.for_torchvision,
    }.items():
        patches.when_imported(name, partial(_if_as_we_know_it, patch))


def _if_as_we_know_it(patch: Callable[[Any], None], module: Any) -> None:
    """A release that loads in another way still needs no more than the headers."""
    with suppress(AttributeError):
        patch(module)


class _Loaders:
    def __init__(self, patches: Patches, notices: Notices, marker: Path) -> None:
        self._patches, self._notices, self._marker = patches, notices, marker

    def for_transformers(self, module: Any) -> None:
        def finding(find: Function) -> Function:
            def found(*args: Any, **kwargs: Any) -> Any:
                source = (
                    inspect.signature(find).bind(*args, **kwargs).arguments["pretrained_model_name_or_path"]
                )
                try:
                    files, index = find(*args, **kwargs)
                except OSError:
                    if _has_checkpoint(source, (kwargs.get("download_kwargs") or kwargs).get("subfolder")):
                        raise
                    return [self._instead_of(source)], None
                return (
                    (files, index) if all(map(_is_there, files or ())) else ([self._instead_of(source)], None)
                )

            return found

        def change(given: dict[str, Any]) -> None:
            model, settings = given["model"], given.get("load_config")
            tied = getattr(model, "all_tied_weights_keys", None) or ()
            keys = (key for key in given.get("expected_keys") or model.state_dict() if key not in tied)
            given.update(state_dict=_shaped_like(model, keys), checkpoint_files=None)
            if settings is not None:  # The names are the model's own already.
                quantizer = _quantizing(settings.hf_quantizer)
                given["load_config"] = dataclasses.replace(
                    settings, weight_mapping=[], hf_quantizer=quantizer
                )

        def with_dtype(choose: Function) -> Function:
            def chosen(*args: Any, **kwargs: Any) -> Any:
                """A multimodal config may name its dtype only for its language model."""
                given = inspect.signature(choose).bind(*args, **kwargs).arguments
                config, files = given.get("config"), given.get("checkpoint_files") or ()
                if config is not None and str(self._marker) in files and getattr(config, "dtype", "") is None:
                    config.dtype = config.get_text_config().dtype
                return choose(*args, **kwargs)

            return chosen

        self._wrap_loading(module.PreTrainedModel, "checkpoint_files", change)
        self._patches.wrap(module, "_get_resolved_checkpoint_files", finding)
        self._patches.wrap(module, "_get_dtype", with_dtype)

    def for_diffusers(self, module: Any) -> None:
        def finding(find: Function) -> Function:
            def found(source: Any, *, weights_name: str, **options: Any) -> Any:
                try:
                    file = find(source, weights_name=weights_name, **options)
                except OSError:
                    # On the hub, a pickle is tried after safetensors.
                    is_last = Path(source).is_dir() or weights_name.endswith(".bin")
                    if not is_last or _has_checkpoint(source, options.get("subfolder")):
                        raise
                    return self._instead_of(source)
                return file if _is_there(file) else self._instead_of(source)

            return found

        def indexing(find: Function) -> Function:
            def found(**options: Any) -> Any:
                index = find(**options)
                return (
                    None
                    if index and options["is_local"] and not _has_checkpoint(Path(index).parent)
                    else index
                )

            return found

        def change(given: dict[str, Any]) -> None:
            state = _shaped_like(given["model"], given["model"].state_dict())
            given.update(
                state_dict=state, loaded_keys=list(state), hf_quantizer=_quantizing(given.get("hf_quantizer"))
            )

        self._wrap_loading(module.ModelMixin, "resolved_model_file", change)
        self._patches.wrap(module, "_get_model_file", finding)
        self._patches.wrap(module, "_fetch_index_file", indexing)

    def for_peft(self, module: Any) -> None:
        def loading(load: Function) -> Function:
            def loaded(model: Any, model_id: Any, adapter_name: str, *args: Any, **options: Any) -> Any:
                def weights(*_: object, **__: object) -> dict[str, Tensor]:
                    self._instead_of(model_id)
                    own = module.get_peft_model_state_dict(model, adapter_name=adapter_name)
                    return {key: _like(tensor) for key, tensor in own.items()}

                with Patches() as meanwhile:
                    if Path(model_id).is_dir() and not _has_checkpoint(model_id, options.get("subfolder")):
                        meanwhile.set(module, "load_peft_weights", weights)
                    return load(model, model_id, adapter_name, *args, **options)

            return loaded

        self._patches.wrap(module.PeftModel, "load_adapter", loading)

    def for_timm(self, module: Any) -> None:
        """Its configs are in its code, as torchvision's are, and a checkpoint changes no shape."""

        def loading(load: Function) -> Function:
            def loaded(model: Any, pretrained_cfg: Any = None, *args: Any, **options: Any) -> None:
                config = pretrained_cfg or getattr(model, "pretrained_cfg", None) or {}
                if not any(
                    map(config.get, ("url", "hf_hub_id", "file"))
                ):  # It then says that there are none.
                    load(model, pretrained_cfg, *args, **options)

            return loaded

        self._patches.wrap_everywhere(module, "load_pretrained", loading)

    def for_torchvision(self, module: Any) -> None:
        def loading(load: Function) -> Function:
            def loaded(model: Any, state_dict: Any, *args: Any, **options: Any) -> Any:
                if isinstance(state_dict, _NoWeights):
                    return load(model, {}, strict=False)
                return load(model, state_dict, *args, **options)

            return loaded

        self._patches.set(module.WeightsEnum, "get_state_dict", returning(_NoWeights()))
        self._patches.wrap(torch.nn.Module, "load_state_dict", loading)

    def _instead_of(self, source: object) -> str:
        """A checkpoint that marks a load as having none. Its one tensor gives the dtype, if the config does not."""
        self._notices.here(
            Notice(
                "no-weights",
                f"no weights were found for {source}, so the model was built from its config alone.",
            )
        )
        self._marker.parent.mkdir(parents=True, exist_ok=True)
        self._marker.write_bytes(
            header_for({"weight": without_values((1,), torch.float32)}, {"format": "pt"})
        )
        return str(self._marker)

    def _wrap_loading(self, owner: type, files: str, change: Callable[[dict[str, Any]], None]) -> None:
        descriptor = inspect.getattr_static(owner, "_load_pretrained_model")
        load = descriptor.__func__

        def loaded(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(load).bind(*args, **kwargs)
            if str(self._marker) in (given.arguments.get(files) or ()):
                change(given.arguments)
            return load(*given.args, **given.kwargs)

        self._patches.set(owner, "_load_pretrained_model", type(descriptor)(loaded))


def _shaped_like(model: Any, keys: Iterable[str]) -> dict[str, Tensor]:
    own = model.state_dict(keep_vars=True)
    return {key: _like(own[key]) for key in keys if isinstance(own.get(key), Tensor)}


def _like(tensor: Tensor) -> Tensor:
    """DeepSpeed's ZeRO-3 has emptied its parameters by now."""
    return without_values(getattr(tensor, "ds_shape", tensor.shape), tensor.dtype)


def _quantizing(quantizer: Any) -> Any:
    """A model has no place for what bitsandbytes keeps beside a weight, so that is quantized afresh."""
    if quantizer is not None and quantizer.quantization_config.quant_method == "bitsandbytes":
        quantizer = copy.copy(quantizer)
        quantizer.pre_quantized = False
    return quantizer


def _has_checkpoint(folder: Any, subfolder: str | None = None) -> bool:
    return any(
        _is_there(file) for pattern in _CHECKPOINTS for file in Path(folder, subfolder or "").glob(pattern)
    )


def _is_there(file: Any) -> bool:
    """A clone without Git LFS has pointers in the place of its weights."""
    if not (path := Path(file)).is_file():
        return False
    if path.stat().st_size > _LARGEST_POINTER_BYTES:
        return True
    with path.open("rb") as opened:
        return header_in(opened) is not None
