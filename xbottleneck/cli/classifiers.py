"""Loading the model that a command names, with its checkpoint and its preprocessing."""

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

import xbottleneck as xb
from xbottleneck.base.errors import UsageError, XBottleneckError, check_choice, first_line
from xbottleneck.base.files import surviving_folder
from xbottleneck.base.text import quote
from xbottleneck.cli.options import MODEL, flag_of, lines, seat, without_none

Model = Annotated[
    str,
    typer.Argument(
        help="A model's folder, a timm name, torchvision:NAME, hf-hub:OWNER/NAME, a TorchScript "
        "file, or MODULE:FUNCTION for your own function that returns the model."
    ),
]
SavedModel = Annotated[str, typer.Argument(help="A saved model's folder, or hf-hub:OWNER/NAME.")]
Transform = Annotated[
    str | None,
    MODEL("Your evaluation transform, or a function that returns it.", metavar="FILE.py:NAME"),
]
Backbone = Annotated[
    str | None, MODEL("MODULE:FUNCTION that rebuilds a saved model's backbone, if it is your own.")
]
_FUNCTION = re.compile(
    r"(?!(hf[-_]hub|local-dir|torchvision(\.models)?):)(?P<module>.+):(?P<name>[^\W\d][\w.]*)"
)
_PIXELS = ("input_size", "resize", "crop_pct", "interpolation", "mean", "std", "channel_order")


@dataclasses.dataclass(frozen=True)
class ModelOptions:
    """A model's weights and preprocessing. What is left out is inferred from labelled images."""

    checkpoint: Annotated[Path | None, MODEL("A file of your own weights for the model.")] = None
    weights: Annotated[str | None, MODEL("The checkpoint's key to load, such as model_ema.")] = None
    classes: Annotated[Path | None, MODEL("A file of class names, a line for each output.")] = None
    transform: Transform = None
    input_size: Annotated[int | None, MODEL("The input's side, in pixels.", min=1)] = None
    resize: Annotated[
        str | None, MODEL("squash stretches the image, center crops it, and border pads it.")
    ] = None
    crop_pct: Annotated[float | None, MODEL("The fraction of each side that a crop keeps.")] = None
    interpolation: Annotated[str | None, MODEL("For resizing, such as bilinear or bicubic.")] = None
    mean: Annotated[str | None, MODEL("The normalisation mean, 0 to 1: a number or R,G,B.")] = None
    std: Annotated[str | None, MODEL("The normalisation std, in the same form as --mean.")] = None
    channel_order: Annotated[
        str | None, MODEL("rgb, or bgr as in OpenCV. --mean and --std follow this order.")
    ] = None
    transform_input: Annotated[
        bool | None, MODEL("The argument that a torchvision Inception or GoogLeNet was built with.")
    ] = None
    no_check: Annotated[bool, MODEL("Skip the preprocessing check.", "--no-check")] = False

    def __post_init__(self) -> None:
        if self.weights and not self.checkpoint:
            raise UsageError("--weights chooses within a checkpoint. Give --checkpoint too.")
        if self.transform and (both := [name for name in self.given if name in _PIXELS[1:]]):
            raise UsageError(f"{flag_of(both[0])} cannot be set too, since --transform decides it.")

    @property
    def given(self) -> list[str]:
        fields = dataclasses.fields(self)
        return [one.name for one in fields if getattr(self, one.name) is not one.default]

    @property
    def changes(self) -> dict[str, Any]:
        """The fields of `Preprocessing` that are given, except the input size."""
        if self.resize is not None:
            check_choice("--resize", self.resize, ("squash", "center", "border"))
        is_whole = self.crop_pct is None and self.resize in ("squash", "border")
        return without_none(
            crop_mode=self.resize,
            crop_pct=1.0 if is_whole else self.crop_pct,
            interpolation=self.interpolation,
            channel_order=self.channel_order,
            mean=_numbers("--mean", self.mean),
            std=_numbers("--std", self.std),
        )

    def refuse(self, why: str, but: Collection[str] = ()) -> None:
        """Raise an error if any option is given that would otherwise be ignored."""
        for name in (name for name in self.given if name not in but):
            raise UsageError(f"{flag_of(name)} cannot be used here: {why}.")


_DEFAULTS = ModelOptions()


def _numbers(flag: str, text: str | None) -> list[float] | None:
    try:
        return None if text is None else list(map(float, re.split(r"[,\s]+", text.strip("()[] "))))
    except ValueError as error:
        raise UsageError(f"{flag} takes one number, or R,G,B; got {quote(text)}.") from error


def saved(model: str, backbone: str | None = None, transform: str | None = None) -> Any:
    net = None if backbone is None else _network(backbone, _DEFAULTS, False, "none")
    return xb.load(model, backbone=net, preprocessing=_transform(transform))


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
    setup: ModelOptions = _DEFAULTS,
    backbone: str | None = None,
    many_labels: bool | None = None,
    *,
    used: Collection[str] = (),
    pretrained: bool = True,
    needed: str = "all",
) -> Any:
    """Load a saved model, or build a library's or the user's model as its options describe.

    Args:
        used: The options that the caller applies to a saved model. Any others are refused.
        needed: Which weights a transformers model must have, as for `from_pretrained`.
    """
    if is_saved(model):
        why = f"{model} is a saved model, which keeps its own preprocessing"
        setup.refuse(why, but=["transform", "no_check", *used])
        return saved(model, backbone, setup.transform)
    return xb.declare(
        _network(model, setup, pretrained, needed),
        classes=lines(setup.classes),
        many_labels=many_labels,
        input_size=setup.input_size,
        preprocessing=_transform(setup.transform) or setup.changes,
        check=False if setup.no_check else None,
    )


def features_of(model: str, setup: ModelOptions, pretrained: bool = True) -> Any:
    """Load a model for its features alone. A saved model may then take other preprocessing."""
    from xbottleneck.models.wrapped import backbone_of

    net = classifier(model, setup, used=_PIXELS, pretrained=pretrained, needed="features")
    return backbone_of(net, setup.input_size, setup.changes)


def audit_folder(audit: str) -> str:
    """The folder of a saved audit, given either that folder or the `--out` of `audit`."""
    inner = Path(audit).expanduser() / "audit"
    has_inner = os.path.exists(surviving_folder(inner) / "config.json")  # noqa: PTH110
    return str(inner) if has_inner and not _config(audit) else audit


def saved_audit(audit: str, backbone: str | None = None, transform: str | None = None) -> Any:
    from xbottleneck.swaps.audited import require_audit

    return require_audit(saved(audit_folder(audit), backbone, transform), audit)


def _network(model: str, setup: ModelOptions, pretrained: bool, needed: str) -> Any:
    """A library's model or the user's own, with the checkpoint's weights if there is one."""
    import torch

    from xbottleneck.models import building
    from xbottleneck.models.sources.transformers import from_pretrained

    file = setup.checkpoint and setup.checkpoint.expanduser()
    if setup.transform_input is not None and not (file and building.has_transform_input(model)):
        raise UsageError(
            "--transform-input and --no-transform-input are only for a --checkpoint of "
            "torchvision:inception_v3 or torchvision:googlenet. Leave the option out."
        )
    if match := _FUNCTION.fullmatch(model):
        net = _model_from(match)
    elif building.is_torchscript(Path(model).expanduser()):
        net = torch.jit.load(Path(model).expanduser(), "cpu")
    elif "model_type" in _config(model):
        net = from_pretrained(model, "none" if file else needed)
    elif Path(model).expanduser().is_file():
        raise UsageError(
            f"{model} is a file. For your own weights, name their architecture: resnet18 "
            "--checkpoint FILE, for instance. For your own code, name a function: FILE.py:FUNCTION."
        )
    elif file:
        side = _side(setup)
        return building.from_checkpoint(model, file, side, setup.weights, setup.transform_input)
    else:
        return building.create(model, pretrained=pretrained, size=_side(setup))
    return building.with_checkpoint(net, model, file, setup.weights) if file else net


def _side(setup: ModelOptions) -> int | None:
    """The input size that a vision transformer must be built for."""
    from xbottleneck.models.transform import Transform

    if setup.input_size is None and (function := _transform(setup.transform)):
        with suppress(XBottleneckError):  # `declare` says what is wrong with it
            if (transform := Transform(function)).has_one_size:
                return transform.input_size[1]
    return setup.input_size


def _config(model: str) -> dict[str, Any]:
    """The config.json of a folder or a Hub repository, which tells which library saved it."""
    from xbottleneck.api.saved_format import CONFIG, local_folder, peek_config

    return peek_config(local_folder(model, [CONFIG]))


def _resolved(match: re.Match[str], advice: str, is_maker: Callable[[Any], bool]) -> Any:
    """Import the user's ``MODULE:NAME`` or ``FILE.py:NAME``, and call it if it `is_maker`."""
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
