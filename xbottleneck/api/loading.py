"""Loading a saved model."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xbottleneck.api import hub_files
from xbottleneck.api.migration import (
    migrate,
    migrate_weights,
    took_logs_for_logits,
    warn_if_misread,
)
from xbottleneck.api.protocol import METHODS, Method
from xbottleneck.api.saved_format import (
    CONFIG,
    EXTRA,
    FORMAT,
    FORMAT_VERSION,
    PROBE,
    TRAINED_ON,
    WEIGHTS,
    checksum,
    read_config,
    take_crops,
)
from xbottleneck.backbone import Backbone, rebuild, saved_transforms
from xbottleneck.backbone.declaration import Declaration, Declared
from xbottleneck.backbone.decoding import Decoding
from xbottleneck.backbone.probing import same_output
from xbottleneck.backbone.setup import Origins
from xbottleneck.backbone.sources import unwrap
from xbottleneck.backbone.wrapped import CropFiles, Saved, WrappedModel
from xbottleneck.base.errors import StorageError, first_line, warn
from xbottleneck.base.files import surviving_folder
from xbottleneck.base.limits import MAX_PROBE_VALUES
from xbottleneck.base.version import __version__
from xbottleneck.concepts.heads.predictors import PredictorLike

_DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_FACTORIES = {
    torch.empty,
    torch.zeros,
    torch.ones,
    torch.full,
    torch.arange,
    torch.eye,
    torch.randn,
    torch.rand,
}
_COPY_AGAIN = "Copy or save the model again."


class _Given(NamedTuple):
    """The user's own code, which no saved model holds."""

    net: nn.Module | None
    predictor: PredictorLike | None
    transform: Callable[..., Any] | None


class _SizeLimit(TorchFunctionMode):
    """Refuses to make a tensor that is larger than any in the file, or than any probe needs.

    A model is built from the sizes in its config, before those can be compared with its weights.
    """

    def __init__(self, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self._most = max(MAX_PROBE_VALUES, *(one.numel() for one in weights.values()))

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        options = options or {}
        if function in _FACTORIES:
            try:
                size = function(*arguments, **options | {"device": "meta"}).numel()
            except RuntimeError as error:
                raise ValueError(first_line(error)) from error
            if size > self._most:
                raise ValueError(f"a size in its config asks for {size:,} values at once")
        return function(*arguments, **options)


def load(
    path: str | os.PathLike[str],
    *,
    backbone: nn.Module | None = None,
    predictor: PredictorLike | None = None,
    preprocessing: Callable[..., Any] | None = None,
) -> Any:
    """Open a folder that `save` wrote, on the CPU. It runs no code from there.

    It gives what was saved: a `ConceptModel`, a `Classifier`, a `Debater`, an `Audit` or a
    `Repaired` model.

    Args:
        path: The folder, which needs no network; or ``"hf-hub:owner/name"``, with an optional
            ``@revision``.
        backbone: A model made as the wrapped one was, if `save` said that one would be needed.
            The saved weights go into a copy of it.
        predictor: The module or function that was given as ``predictor=``, if one was.
        preprocessing: Your transform, if `save` said that it would be needed. It is checked
            against the one that was saved.
    """
    is_shared = str(path).startswith(hub_files.PREFIX)
    path = hub_files.download(str(path), [CONFIG, WEIGHTS]) if is_shared else path
    folder = surviving_folder(Path(path).expanduser())
    config, given = _read_config(folder), _Given(backbone, predictor, preprocessing)
    try:
        weights = migrate_weights(config, _read_weights(folder, config["weights_sha256"]))
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]), _SizeLimit(weights):
            return _rebuild(folder, migrate(config), weights, given)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        cause = f"{error} is missing or wrong" if isinstance(error, KeyError) else first_line(error)
        raise StorageError(
            f"The model in {folder} cannot be rebuilt: {cause}. Check that {CONFIG} is as it was "
            "saved, and that timm and any backbone= are as they were then."
        ) from error


def _read_config(folder: Path) -> dict[str, Any]:
    file = folder / CONFIG
    if not file.is_file():
        state = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
        state = state if folder.exists() else "does not exist"
        raise StorageError(f"{folder} {state}. Give the folder that xb.save or `fit --out` wrote.")
    try:
        config = read_config(folder)
    except (OSError, ValueError) as error:
        raise StorageError(
            f"{file} is truncated or damaged ({first_line(error)}). {_COPY_AGAIN}"
        ) from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise StorageError(f"{file} is not from xbottleneck. Give the folder that xb.save wrote.")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise StorageError(f"{file} has no valid format_version. {_COPY_AGAIN}")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{folder} is in format version {version}, from xbottleneck "
            f"{config.get('library_version')}, which is newer than this one ({__version__}, format "
            f"{FORMAT_VERSION}). Upgrade xbottleneck."
        )
    return config


def _read_weights(folder: Path, expected: str) -> dict[str, Tensor]:
    file = folder / WEIGHTS
    try:
        if checksum(file) == expected:
            return load_file(file)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"{file} cannot be read: {first_line(error)}. {_COPY_AGAIN}") from error
    raise StorageError(f"{file} is truncated or damaged: its checksum is wrong. {_COPY_AGAIN}")


def _rebuild(
    folder: Path, config: dict[str, Any], weights: dict[str, Tensor], given: _Given
) -> Method:
    extra = {n.removeprefix(EXTRA): weights.pop(n) for n in list(weights) if n.startswith(EXTRA)}
    model = _build(folder, config, given, extra, take_crops(weights))
    _fill(model.network, folder, weights)
    model.network.restore(config)
    if model.network.has_own_head:
        warn_if_misread(folder, model.network.backbone)
    return model


def _build(
    folder: Path, config: dict[str, Any], given: _Given, extra: dict[str, Tensor], crops: CropFiles
) -> Any:
    """The model, before its weights go in."""

    def build(part: dict[str, Any]) -> Any:
        return METHODS[part["model"]].from_config(part, saved)

    if (inner := config["inner"]) and not isinstance(given.net, WrappedModel):
        held = _build(folder, inner, given._replace(predictor=None), {}, {})
        held.restore(inner)
        given = given._replace(net=held.eval())
    backbone = _build_backbone(folder, config, given)
    saved = Saved(folder, backbone, given.predictor, build, extra, crops)
    return build(config)


def _build_backbone(folder: Path, config: dict[str, Any], given: _Given) -> Backbone:
    if given.net is None and config["backbone"] is None:
        raise StorageError(
            f"The backbone in {folder} cannot be rebuilt from a name. "
            "Pass a model made the same way: xb.load(path, backbone=model)."
        )
    net, said = unwrap(rebuild.build(config["backbone"]) if given.net is None else given.net)
    is_absent = saved_transforms.needs_code(config["preprocessing"])
    transform = given.transform or (said.transform if is_absent else None)
    pipeline, shape = (
        saved_transforms.build(config["preprocessing"], transform),
        config["input_shape"],
    )
    if math.prod(shape) > MAX_PROBE_VALUES:
        raise ValueError(f"its input_shape is over the limit of {MAX_PROBE_VALUES:,} values")
    declared = Declaration(
        **config["declaration"],
        decoding=Decoding(**config["decoding"]),
        inherited=(pipeline, Origins(**config["origins"])),
    )

    def built(declared: Declaration) -> Backbone:
        backbone = Backbone(Declared(net, declared), shape if len(shape) == 3 else None)
        backbone.to("cpu", _DTYPES[config["dtype"]]).adopt(pipeline, shape)
        return backbone

    backbone = built(declared)
    if took_logs_for_logits(config, backbone):
        return built(replace(declared, output="logits"))
    return backbone


def _fill(model: WrappedModel, folder: Path, weights: dict[str, Tensor]) -> None:
    probe, model.trained_on = weights.pop(PROBE), weights.pop(TRAINED_ON)
    wanted = {name: value.shape for name, value in model.state_dict().items()}
    saved = {name: value.shape for name, value in weights.items()}
    if odd := [name for name in wanted | saved if wanted.get(name) != saved.get(name)]:
        shapes = [tuple(side[odd[0]]) if odd[0] in side else "absent" for side in (saved, wanted)]
        raise ValueError(f"the weight {odd[0]} is {shapes[0]} in the file and {shapes[1]} here")
    model.load_state_dict(weights)
    # Loose enough for another device's rounding, which in half precision can be much larger.
    now = model.backbone.probe(model.backbone.input_shape or ())
    if not same_output(now, probe, 0.02):
        message = (
            f"The backbone computes other features than when {folder} was saved, so predictions "
            "would differ. Pass backbone=, made with the same arguments and version of timm."
        )
        if model.backbone.dtype.itemsize >= 4 or not same_output(now, probe, 0.2):
            raise StorageError(message)
        warn(f"{message} In half precision, rounding may be the cause.")
