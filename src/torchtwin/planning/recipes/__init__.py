"""A layout in its trainer's own words, ready to paste."""

import shlex
from collections.abc import Callable
from typing import NamedTuple

from torchtwin.models import Model
from torchtwin.planning.layout import Layout
from torchtwin.planning.recipes import megatron, nanotron, torchtitan, transformers
from torchtwin.planning.recipes.spelling import Launch

_RECIPES: dict[str, Callable[[Model, Layout, Launch], tuple[str, str | None]]] = {
    "megatron": megatron.recipe,
    "torchtitan": torchtitan.recipe,
    "transformers": transformers.recipe,
    "nanotron": nanotron.recipe,
}


class Recipe(NamedTuple):
    settings: str | None
    command: str | None


def recipe_for(model: Model, layout: Layout, launch: Launch) -> Recipe:
    """Empty where the trainer cannot run the layout."""
    return (
        Recipe(None, None)
        if layout.beyond_trainer()
        else Recipe(*_RECIPES[layout.trainer.name](model, layout, launch))
    )
