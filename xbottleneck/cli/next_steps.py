"""The commands that a page offers to copy, made from the one that the user typed."""

import os
import shlex
from pathlib import Path
from typing import Any

import typer

from xbottleneck.base.text import without_paths
from xbottleneck.cli import classifiers
from xbottleneck.evaluation.section import Command

_GATE = {"fail": True, "names": False, "debate": False, "effects": False, "phrases": None}
_PATHS = {"folder", "audit", "checkpoint", "classes", "table", "train", "val", "test", "subject"}


def next_steps(context: typer.Context, audit: object) -> dict[str, Command]:
    """The commands to repair the model and to check the next one. ``audit`` is the saved audit."""
    model = context.params["model"]
    is_audit = context.command.name == "audit"
    backbone = context.params["backbone"] or (classifiers.is_function(model) and model) or None
    repair = _command(context, "remove", audit=audit, out="repaired", only=None, backbone=backbone)
    own = {} if is_audit else {"model": "MODEL", "baseline": None}
    gate = _command(context, "audit", out="gate", **_GATE, **own)
    return {
        "repair": Command(repair, f"{repair} --marks marks.json"),
        "gate": Command(gate, f"{gate} --allow marks.json"),
    }


def after_repair(context: typer.Context, repaired: Path) -> dict[str, Command]:
    marks = context.params["marks"]
    audit = _command(context, "audit", model=repaired, out="gate", only=None, allow=marks, **_GATE)
    return {"recheck": Command(audit)}


def _command(context: Any, name: str, **changes: Any) -> str:
    """The command line for ``name``, with every typed option that it shares with this command."""
    typed = {
        option: value
        for option, value in context.params.items()
        if context.get_parameter_source(option).name == "COMMANDLINE"
        if option not in ("overwrite", "as_json", "details", "images")
    }
    given, words, flags = typed | changes, ["xbottleneck", name], []
    for one in context.parent.command.commands[name].params:
        value = given.get(one.name)
        if isinstance(value, bool):
            flags += (one.opts if value else one.secondary_opts)[:1]
        elif value is not None:
            for each in value if isinstance(value, list | tuple) else [value]:
                text = _shown(str(each), one.name, context.params["file_names"])
                if one.param_type_name == "argument":
                    words.append(text)
                else:
                    flags += [one.opts[0], text]
    return shlex.join(words + flags)


def _shown(text: str, option: str, file_names: bool) -> str:
    """An option's value, or a placeholder for a private path, since pages get shared."""
    text = text.removeprefix(f"{Path.cwd()}{os.sep}")
    is_private = without_paths(text) != text or Path(text).expanduser().is_absolute()
    return option.upper() if is_private or (option in _PATHS and not file_names) else text
