"""The ways to name a model in a command, and to say how it is run."""

import dataclasses
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from xbottleneck.base.errors import (
    UsageError,
    XBottleneckError,
    check_choice,
    first_line,
    parse_json,
)
from xbottleneck.base.files import surviving_folder
from xbottleneck.base.text import quote
from xbottleneck.cli.options import lines

Model = Annotated[
    str,
    typer.Argument(
        help="A model's folder, a timm name, torchvision:NAME, hf-hub:OWNER/NAME, a TorchScript "
        "file, or MODULE:FUNCTION for a function of yours that returns the model."
    ),
]
SavedModel = Annotated[
    str, typer.Argument(help="The folder that `--out` wrote, or hf-hub:OWNER/NAME.")
]
Transform = Annotated[
    str | None,
    typer.Option(
        metavar="FILE.py:NAME",
        help="The transform that you evaluate with, or a function that returns it.",
    ),
]
Backbone = Annotated[
    str | None,
    typer.Option(help="MODULE:FUNCTION, for a saved model whose backbone was a module of yours."),
]
_FUNCTION = re.compile(
    r"(?!(hf[-_]hub|local-dir|torchvision(\.models)?):)(?P<module>.+):(?P<name>[^\W\d][\w.]*)"
)
_PIXELS = ("input_size", "resize", "crop_pct", "interpolation", "mean", "std", "channel_order")


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """How the model was trained. Labelled images settle what is left out."""

    checkpoint: Annotated[Path | None, typer.Option(help="Your own weights for the model.")] = None
    weights: Annotated[
        str | None, typer.Option(help="Which of the checkpoint's sets, such as model_ema.")
    ] = None
    classes: Annotated[
        Path | None, typer.Option(help="A file of the outputs' names, one to a line, in order.")
    ] = None
    transform: Transform = None
    input_size: Annotated[int | None, typer.Option(min=1, help="The input's side in pixels.")] = (
        None
    )
    resize: Annotated[
        str | None,
        typer.Option(help="squash fits both sides; center, the short one; border, the long one."),
    ] = None
    crop_pct: Annotated[float | None, typer.Option(help="The share of each side to keep.")] = None
    interpolation: Annotated[str | None, typer.Option(help="bilinear, bicubic or the like.")] = None
    mean: Annotated[
        str | None, typer.Option(help="Subtracted, on a scale of 0 to 1: one number, or R,G,B.")
    ] = None
    std: Annotated[str | None, typer.Option(help="Divided by, likewise.")] = None
    channel_order: Annotated[
        str | None,
        typer.Option(help="rgb, or bgr as OpenCV reads files. --mean and --std follow it."),
    ] = None
    transform_input: Annotated[
        bool | None,
        typer.Option(
            "--transform-input/--no-transform-input",
            help="For a checkpoint of torchvision's Inception or GoogLeNet: how it was built.",
        ),
    ] = None
    no_check: Annotated[
        bool, typer.Option("--no-check", help="Run the model so, whatever the labels say.")
    ] = False

    def __post_init__(self) -> None:
        if self.weights and not self.checkpoint:
            raise UsageError("--weights chooses within a checkpoint. Give --checkpoint too.")
        if self.transform and (both := [name for name in self.given if name in _PIXELS[1:]]):
            raise UsageError(
                f"--transform makes the pixels, so {_flag(both[0])} cannot be set too."
            )

    @property
    def given(self) -> list[str]:
        fields = dataclasses.fields(self)
        return [one.name for one in fields if getattr(self, one.name) is not one.default]

    @property
    def changes(self) -> dict[str, Any]:
        """The fields of `Preprocessing` that are given, but for the size."""
        if self.resize is not None:
            check_choice("--resize", self.resize, ("squash", "center", "border"))
        is_whole = self.crop_pct is None and self.resize in ("squash", "border")
        fields = {"crop_mode": self.resize, "crop_pct": 1.0 if is_whole else self.crop_pct}
        fields |= {"interpolation": self.interpolation, "channel_order": self.channel_order}
        statistics = {"mean": _numbers("--mean", self.mean), "std": _numbers("--std", self.std)}
        return {name: value for name, value in (fields | statistics).items() if value is not None}

    def refuse(self, why: str, but: Collection[str] = ()) -> None:
        """Raise an error if any option is given that would otherwise be ignored."""
        for name in (name for name in self.given if name not in but):
            raise UsageError(f"{_flag(name)} cannot be used here: {why}.")


NOTHING_SAID = ModelOptions()


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else list(map(float, re.split(r"[,\s]+", text.strip("()[] "))))
    except ValueError as error:
        raise UsageError(f"{flag} takes one number, or R,G,B; got {quote(text)}.") from error


def saved(model: str, backbone: str | None = None, transform: str | None = None) -> Any:
    from xbottleneck.api.storage import load

    net = None if backbone is None else _network(backbone, NOTHING_SAID, False, "none")
    return load(model, backbone=net, preprocessing=_transform(transform))


def is_function(model: str) -> bool:
    return _FUNCTION.fullmatch(model) is not None


def is_saved(model: str) -> bool:
    """Whether this names one of our saved models, rather than a library's or the user's."""
    from xbottleneck.api.saved_format import FORMAT

    if config := _config(model):
        return config.get("format") == FORMAT
    path = Path(model).expanduser()
    return path.is_dir() or (len(path.parts) > 1 and ":" not in model and not path.exists())


def classifier(
    model: str,
    setup: ModelOptions = NOTHING_SAID,
    backbone: str | None = None,
    many_labels: bool | None = None,
    *,
    used: Collection[str] = (),
    pretrained: bool = True,
    needed: str = "all",
) -> Any:
    """A saved model; or a library's or the user's, with all that its options say of it.

    Args:
        used: The options that the caller applies to a saved model. Any others are refused.
        needed: As for `from_pretrained`.
    """
    from xbottleneck.api.running import declare

    if is_saved(model):
        why = f"{model} is a saved model, which keeps its own set-up"
        setup.refuse(why, but=["transform", "no_check", *used])
        return saved(model, backbone, setup.transform)
    return declare(
        _network(model, setup, pretrained, needed),
        classes=lines(setup.classes),
        many_labels=many_labels,
        input_size=setup.input_size,
        preprocessing=_transform(setup.transform) or setup.changes,
        check=False if setup.no_check else None,
    )


def features_of(model: str, setup: ModelOptions, pretrained: bool = True) -> Any:
    """For a command that needs no head. It may run a saved model on other pixels."""
    from xbottleneck.models.wrapped import backbone_of

    net = classifier(model, setup, used=_PIXELS, pretrained=pretrained, needed="features")
    return backbone_of(net, setup.input_size, setup.changes)


def audit_folder(audit: str) -> str:
    """A saved audit, from itself or from the folder that the command wrote it in."""
    inner = Path(audit).expanduser() / "audit"
    has_inner = os.path.exists(surviving_folder(inner) / "config.json")  # noqa: PTH110
    return str(inner) if has_inner and not _config(audit) else audit


def saved_audit(audit: str, backbone: str | None = None, transform: str | None = None) -> Any:
    from xbottleneck.swaps.audited import require_audit

    loaded = saved(audit_folder(audit), backbone, transform)
    return require_audit(loaded, audit)


def _network(model: str, setup: ModelOptions, pretrained: bool, needed: str) -> Any:
    """A library's model or the user's own, with the checkpoint's weights if there is one."""
    import torch

    from xbottleneck.models.building import (
        create,
        from_checkpoint,
        has_transform_input,
        is_torchscript,
        with_checkpoint,
    )
    from xbottleneck.models.sources.transformers import from_pretrained

    file = setup.checkpoint and setup.checkpoint.expanduser()
    if setup.transform_input is not None and not (file and has_transform_input(model)):
        raise UsageError(
            "--transform-input and --no-transform-input are only for a --checkpoint of "
            "torchvision:inception_v3 or torchvision:googlenet. Leave the option out."
        )
    if match := _FUNCTION.fullmatch(model):
        net = _model_from(match)
    elif is_torchscript(Path(model).expanduser()):
        net = torch.jit.load(Path(model).expanduser(), "cpu")
    elif "model_type" in _config(model):
        net = from_pretrained(model, "none" if file else needed)
    elif Path(model).expanduser().is_file():
        raise UsageError(
            f"{model} is a file. For your own weights, name their architecture: resnet18 "
            "--checkpoint FILE, for instance. For your own code, name a function: FILE.py:FUNCTION."
        )
    elif file:
        return from_checkpoint(model, file, _side(setup), setup.weights, setup.transform_input)
    else:
        return create(model, pretrained=pretrained, size=_side(setup))
    return with_checkpoint(net, model, file, setup.weights) if file else net


def _side(setup: ModelOptions) -> int | None:
    """That which a transformer has to be built for."""
    from xbottleneck.models.transform import Transform

    if setup.input_size is None and (function := _transform(setup.transform)):
        with suppress(XBottleneckError):  # `declare` says what is wrong with it
            if (transform := Transform(function)).has_one_size:
                return transform.input_size[1]
    return setup.input_size


def _config(model: str) -> dict[str, Any]:
    """The config.json of a folder or a repository, which tells whose model it is; or nothing."""
    from xbottleneck.api import storage
    from xbottleneck.api.saved_format import CONFIG

    is_shared = model.startswith(storage.PREFIX)
    folder = storage.download(model, [CONFIG]) if is_shared else Path(model).expanduser()
    with suppress(OSError, ValueError, TypeError):  # whatever loads it will say what is wrong
        return dict(parse_json((surviving_folder(folder) / CONFIG).read_bytes()))
    return {}


def _resolved(match: re.Match[str], advice: str, is_maker: Callable[[Any], bool]) -> Any:
    """Something of the user's, from a module's name or a file's path; or what that returns."""
    file = Path(match["module"]).expanduser()
    folder, stem = (file.parent, file.stem) if file.suffix == ".py" else (Path(), match["module"])
    sys.path.insert(0, str(folder.absolute()))
    try:
        found = pkgutil.resolve_name(f"{stem}:{match['name']}")
        return found() if is_maker(found) else found
    except Exception as error:
        raise UsageError(
            f"{match[0]} failed ({type(error).__name__}: {first_line(error)}). {advice}"
        ) from error


def cue(text: str) -> Any:
    """A registered name with its options, or the user's own function or class."""
    from xbottleneck.cli.options import seat

    if "=" in text or not (match := _FUNCTION.fullmatch(text)):
        return seat(text)
    return _resolved(match, "It must be a cue: a function of images and donors.", lambda _: False)


def _model_from(match: re.Match[str]) -> Any:
    from torch import nn

    advice = "It must be a function that takes no arguments and returns the model."
    net = _resolved(match, advice, lambda found: not isinstance(found, nn.Module))
    if not isinstance(net, nn.Module):
        raise UsageError(f"{match[0]} must return an nn.Module; got {type(net).__name__}.")
    return net


def _transform(text: str | None) -> Any:
    def is_maker(found: Any) -> bool:
        if not (inspect.isfunction(found) or inspect.isclass(found)):
            return False
        return all(p.default is not p.empty for p in inspect.signature(found).parameters.values())

    if text is None:
        return None
    advice = "It must be a transform, or a function that takes no arguments and returns one."
    if not (match := _FUNCTION.fullmatch(text)):
        raise UsageError(f"--transform is written FILE.py:NAME; got {quote(text)}.")
    if not callable(transform := _resolved(match, advice, is_maker)):
        raise UsageError(f"{text} is a {type(transform).__name__}. {advice}")
    return transform
