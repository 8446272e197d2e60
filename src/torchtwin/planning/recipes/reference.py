"""The command that tries a layout on the reference transformer, with no trainer installed."""

import shlex
from dataclasses import fields

from torchtwin.errors import TorchtwinError
from torchtwin.planning.layout import Layout
from torchtwin.planning.recipes.spelling import Launch
from torchtwin.strategies import layout as reference
from torchtwin.strategies.config import read_config


def reference_command(layout: Layout, launch: Launch) -> str | None:
    """None where that cannot run the model or the layout. Its stages are always equal."""
    if layout.cp * layout.ep > 1 or layout.lora or layout.offload != "none":
        return None
    try:
        own = reference.Layout(**{each.name: getattr(layout, each.name) for each in fields(reference.Layout)})
        reference.check_layout(read_config(launch.config), own)
    except TorchtwinError:
        return None
    return f"{launch.torchrun} {shlex.join(['-m', 'torchtwin.strategies', launch.config, *own.flags()])}"
