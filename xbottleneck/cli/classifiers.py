"""The ways to name a model in a command."""

import json
import pkgutil
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from xbottleneck.base.errors import UsageError, first_line

Model = Annotated[
    str,
    typer.Argument(
        help="A model's folder, a timm name, hf-hub:OWNER/NAME, or MODULE:FUNCTION for a "
        "function of yours that returns the model."
    ),
]
SavedModel = Annotated[
    str, typer.Argument(help="The folder that `--out` wrote, or hf-hub:OWNER/NAME.")
]
Checkpoint = Annotated[Path | None, typer.Option(help="Your own weights for the model.")]
Backbone = Annotated[
    str | None,
    typer.Option(help="MODULE:FUNCTION, for a saved model whose backbone was a module of yours."),
]
_FUNCTION = re.compile(r"(?!(hf[-_]hub|local-dir):)(?P<module>.+):(?P<name>[^\W\d][\w.]*)")


def saved(model: str, backbone: str | None = None) -> Any:
    from xbottleneck.api.loading import load

    return load(model, backbone=None if backbone is None else network(backbone, pretrained=False))


def is_saved(model: str) -> bool:
    """Whether this names one of our saved models, rather than a library's or the user's."""
    from xbottleneck.api.saved_format import FORMAT

    if config := _config(model):
        return config.get("format") == FORMAT
    path = Path(model).expanduser()
    return path.is_dir() or (len(path.parts) > 1 and ":" not in model and not path.exists())


def classifier(
    model: str, checkpoint: Path | None = None, size: int | None = None, backbone: str | None = None
) -> Any:
    """A saved model, or else what `network` gives."""
    if checkpoint is None and is_saved(model):
        return saved(model, backbone)
    return network(model, checkpoint, size)


def saved_audit(audit: str, backbone: str | None = None) -> Any:
    """From a saved audit, or from the folder that the command wrote it in."""
    from xbottleneck.patterns.model import Audit

    inner = Path(audit).expanduser() / "audit"
    if not isinstance(loaded := saved(str(inner) if inner.is_dir() else audit, backbone), Audit):
        raise UsageError(f"{audit} is not an audit. Make one with `xbottleneck audit`.")
    return loaded


def declared(
    net: Any, classes: list[str] | None, many_labels: bool | None, size: int | None = None
) -> Any:
    """A library's model with what its options say of it. A saved one knows all that."""
    from xbottleneck.api.declaring import declare
    from xbottleneck.backbone.wrapped import WrappedModel

    if isinstance(net, WrappedModel):
        return net
    return declare(net, classes=classes, many_labels=many_labels, input_size=size)


def network(
    model: str, checkpoint: Path | None = None, size: int | None = None, pretrained: bool = True
) -> Any:
    """A library's model or the user's own, with the checkpoint's weights if there is one."""
    from xbottleneck.backbone.checkpoints import from_checkpoint, with_checkpoint
    from xbottleneck.backbone.rebuild import create
    from xbottleneck.backbone.sources.transformers import from_pretrained

    match = _FUNCTION.fullmatch(model)
    if match or "model_type" in _config(model):
        net = _call(match["module"], match["name"]) if match else from_pretrained(model)
        return net if checkpoint is None else with_checkpoint(net, model, checkpoint.expanduser())
    if checkpoint is not None:
        return from_checkpoint(model, checkpoint.expanduser(), size)
    if Path(model).expanduser().is_file():
        raise UsageError(
            f"{model} is a file. For your own weights, name their architecture: resnet18 "
            "--checkpoint FILE, for instance. For your own code, name a function: FILE.py:FUNCTION."
        )
    return create(model, pretrained=pretrained, size=size)


def _config(model: str) -> dict[str, Any]:
    """The config.json of a folder or a repository, which tells whose model it is; or nothing."""
    from xbottleneck.api import hub_files
    from xbottleneck.api.saved_format import CONFIG

    is_shared = model.startswith(hub_files.PREFIX)
    folder = hub_files.download(model, [CONFIG]) if is_shared else Path(model).expanduser()
    with suppress(OSError, ValueError, TypeError):  # whatever loads it will say what is wrong
        return dict(json.loads((folder / CONFIG).read_bytes()))
    return {}


def _call(module: str, name: str) -> Any:
    """Run a function of the user's, from a module's name or a file's path."""
    from torch import nn

    file = Path(module).expanduser()
    folder, stem = (file.parent, file.stem) if file.suffix == ".py" else (Path(), module)
    sys.path.insert(0, str(folder.absolute()))
    try:
        found = pkgutil.resolve_name(f"{stem}:{name}")
        net = found if isinstance(found, nn.Module) else found()
    except Exception as error:
        raise UsageError(
            f"{module}:{name} failed ({type(error).__name__}: {first_line(error)}). It must be a "
            "function that takes no arguments and returns the model."
        ) from error
    if not isinstance(net, nn.Module):
        raise UsageError(f"{module}:{name} must return an nn.Module; got {type(net).__name__}.")
    return net
