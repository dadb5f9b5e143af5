"""Saving a model."""

import dataclasses
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file

from xbottleneck.api.protocol import Model, require_model
from xbottleneck.api.saved_format import (
    CONFIG,
    EXTRA,
    FORMAT,
    FORMAT_VERSION,
    PROBE,
    TRAINED_ON,
    WEIGHTS,
    checksum,
)
from xbottleneck.backbone import rebuild, saved_transforms
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base import parallel
from xbottleneck.base.errors import IncompleteSaveWarning, StorageError, first_line, warn
from xbottleneck.base.files import replacing_folder
from xbottleneck.base.version import __version__


def save(model: Model, path: str | os.PathLike[str]) -> Path:
    """Write a model, backbone and all, to a folder that `load` opens with no network.

    A model already saved there is replaced only once the new one is whole. Other files in the
    folder are kept. Returns the folder.
    """
    shape = require_model(model).backbone.input_shape
    if shape is None:
        raise StorageError("This model has not seen an input yet, so it has no head. Fit it first.")
    target = Path(path).expanduser()
    parallel.from_first(lambda: _write(model, shape, target))
    return target


def _write(model: Model, shape: tuple[int, ...], target: Path) -> None:
    check_target(target)
    config = _config(model)
    # Copies, because safetensors refuses weights that share memory.
    weights = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    weights[PROBE] = model.backbone.probe(shape).contiguous()
    weights[TRAINED_ON] = model.trained_on
    weights |= {
        EXTRA + name: one.contiguous().clone() for name, one in model.extra_tensors().items()
    }
    try:
        with replacing_folder(target) as draft:
            save_file(weights, draft / WEIGHTS)
            config["weights_sha256"] = checksum(draft / WEIGHTS)
            (draft / CONFIG).write_text(_as_json(config), "utf-8", "backslashreplace")
            shutil.copymode(draft / CONFIG, draft / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"The model could not be saved to {target}: {first_line(error)}. "
            "What was there is unchanged. Make room, or choose another folder."
        ) from error
    if config["backbone"] is None:
        warn(
            "The backbone cannot be rebuilt from a name and arguments. Its weights are saved, "
            "but xb.load will need backbone=, a model made the same way.",
            IncompleteSaveWarning,
        )
    if saved_transforms.needs_code(config["preprocessing"]):
        warn(
            "The transform is code of your own, which is not saved. To read images, the loaded "
            "model will need it again: xb.load(path, preprocessing=transform).",
            IncompleteSaveWarning,
        )
    for message in model.unsaved():
        warn(message, IncompleteSaveWarning)


def check_target(target: Path) -> None:
    """Refuse a place that cannot take a model, or where saving would overwrite something else."""
    try:
        existing = next(p for p in (target.absolute(), *target.absolute().parents) if p.exists())
        if not existing.is_dir():
            raise StorageError(
                f"{existing} is a file, but a model is a folder. Choose another path."
            )
        holder = target.resolve().parent if target.exists() else existing
        if not os.access(holder, os.W_OK) or os.path.ismount(target.resolve()):
            raise StorageError(f"{target} cannot be written or replaced. Choose another folder.")
        if target.exists() and not _is_ours(target) and _has_files(target):
            raise StorageError(
                f"{target} holds files and is not a saved model. Choose a new or empty folder."
            )
    except OSError as error:
        raise StorageError(f"{target} cannot be used: {first_line(error)}.") from error


def _has_files(folder: Path) -> bool:
    return any(not entry.name.startswith(".") for entry in folder.iterdir())


def _is_ours(folder: Path) -> bool:
    config = folder / CONFIG
    return config.is_file() and f'"format": "{FORMAT}"'.encode() in config.read_bytes()


def _config(model: Model) -> dict[str, Any]:
    backbone = model.backbone
    # A mimic of one of our own classifiers holds all of it as its backbone.
    inner = (
        {"inner": _config(require_model(backbone.net))}
        if isinstance(backbone.net, WrappedModel)
        else {}
    )
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "library_version": __version__,
        **inner,
        "backbone": inner["inner"]["backbone"] if inner else rebuild.describe(backbone),
        "declaration": backbone.source.declared.config(),
        "input_shape": backbone.input_shape,
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "preprocessing": saved_transforms.describe(backbone.preprocessing),
        "decoding": dataclasses.asdict(backbone.decoding),
        "origins": dataclasses.asdict(backbone.origins),
        **model.config(),
    }


def _as_json(config: dict[str, Any]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise StorageError(
            f"The options cannot be saved, because {value!r} is not a JSON value. "
            "Use numbers, text, lists and dicts."
        )

    return json.dumps(config, indent=2, ensure_ascii=False, default=plain) + "\n"
