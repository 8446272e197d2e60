"""The outermost modules that a script calls."""

import weakref

import torch
from torch.nn import Module

from torchtwin.agent.kinds import Call


class Models:
    """It keeps none of them alive."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Module], Call | None]] = {}
        self._at_path = weakref.WeakValueDictionary[int, Module]()
        self._searched: set[int] = set()

    def call_of(self, module: Module) -> Call | None:
        """None for a loss or a transform."""
        if id(module) not in self._known or self._known[id(module)][0]() is not module:
            sizes = list(map(_size, module.parameters()))
            # Quantised and scripted models may keep their weights elsewhere.
            has_weights = sizes or (module._modules and module.state_dict())
            call = Call(class_name(module), sum(sizes), trains=True) if has_weights else None
            self._known[id(module)] = weakref.ref(module), call
        return self._known[id(module)][1]

    def frozen_share(self) -> float:
        models = (model for reference, _ in self._known.values() if (model := reference()) is not None)
        sizes = [(_size(each), each.requires_grad) for model in models for each in model.parameters()]
        return sum(size for size, trained in sizes if not trained) / max(sum(size for size, _ in sizes), 1)

    def is_named(self, module: Module, outermost: Module, name: str) -> bool:
        """By its class; or by the end of its path, where the least deep module that matches counts."""
        if id(outermost) not in self._searched:
            self._searched.add(id(outermost))
            paths = ((f".{class_name(outermost)}.{at}", inner) for at, inner in outermost.named_modules())
            matches = [pair for pair in paths if pair[0].replace("._orig_mod", "").endswith(f".{name}")]
            if matches:
                self._at_path[id(outermost)] = min(matches, key=lambda pair: len(pair[0]))[1]
        kind = type(module)
        classes = kind.__name__, f"{kind.__module__}.{kind.__qualname__}"
        return name in classes or module is self._at_path.get(id(outermost))


def class_name(module: Module) -> str:
    """Of the user's module, even where `torch.compile` or TorchScript has wrapped it."""
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", "ScriptModule"))
    return type(vars(module).get("_modules", {}).get("_orig_mod", module)).__name__


def _size(parameter: torch.Tensor) -> int:
    return 0 if torch.nn.parameter.is_lazy(parameter) else parameter.numel()
