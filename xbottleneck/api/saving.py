"""Saving a model."""

import dataclasses
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import save_file

from xbottleneck.api.migration import migrate
from xbottleneck.api.protocol import METHODS, Method, require_model
from xbottleneck.api.saved_format import (
    CONFIG,
    EXTRA,
    FORMAT,
    FORMAT_VERSION,
    PROBE,
    SEAL,
    TRAINED_ON,
    WEIGHTS,
    checksum,
    crop_tensors,
    read_config,
    seal_of,
)
from xbottleneck.backbone import rebuild, saved_transforms
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base import parallel
from xbottleneck.base.checks import check_count
from xbottleneck.base.errors import IncompleteSaveWarning, StorageError, first_line, warn
from xbottleneck.base.files import replacing_folder, surviving_folder
from xbottleneck.base.names import quote
from xbottleneck.base.outputs import refusal
from xbottleneck.base.progress import say
from xbottleneck.base.version import __version__

# What messages call each method's model. `fit` makes either of the first two, so they are one kind.
_KINDS = {"concepts": "fitted model", "classifier": "fitted model", "repaired": "repaired model"}


def save(
    model: Method,
    path: str | os.PathLike[str],
    *,
    examples: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a model, backbone and all, to a folder that `load` opens with no network.

    A model already saved there is replaced only once the new one is whole. Other files in the
    folder are kept. Returns the folder.

    Args:
        examples: The most crops of your images to keep for each pattern of an audit or a debate. By
            default, all that it shows.
        overwrite: Replace a model of another kind too, or one that has names typed by a person.
    """
    shape = require_model(model).network.backbone.input_shape
    if shape is None:
        raise StorageError("This model has not seen an input yet, so it has no head. Fit it first.")
    most = None if examples is None else check_count("examples", examples, 0)
    target = Path(path).expanduser()
    parallel.from_first(lambda: _write(model, shape, target, most, overwrite))
    return target


def _write(
    model: Method, shape: tuple[int, ...], target: Path, examples: int | None, overwrite: bool
) -> None:
    config = _config(model)
    check_target(target, model.saved_as, overwrite, config)
    crops = model.crops(examples)
    config["crops"] = sum(map(len, crops.values()))
    network = model.network
    # Copies, because safetensors refuses weights that share memory.
    weights = {name: one.cpu().contiguous().clone() for name, one in network.state_dict().items()}
    weights[PROBE] = network.backbone.probe(shape).contiguous()
    weights[TRAINED_ON] = network.trained_on
    weights |= crop_tensors(crops) if config["crops"] else {}
    weights |= {
        EXTRA + name: one.cpu().contiguous().clone() for name, one in model.extra_tensors().items()
    }
    try:
        with replacing_folder(target) as draft:
            save_file(weights, draft / WEIGHTS)
            config["weights_sha256"] = checksum(draft / WEIGHTS)
            config[SEAL] = seal_of(json.loads(_as_json(config)))
            (draft / CONFIG).write_text(_as_json(config), "utf-8", "backslashreplace")
            shutil.copymode(draft / CONFIG, draft / WEIGHTS)
    except (OSError, SafetensorError) as error:
        raise StorageError(
            f"The model could not be saved to {target}: {first_line(error)}. "
            "What was there is unchanged. Make room, or choose another folder."
        ) from error
    if config["crops"]:
        say(
            f"The saved {model.saved_as} holds {config['crops']:,} crops of your images. To keep "
            "none, pass examples=0, or --examples 0 to a command."
        )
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
    for message in network.unsaved():
        warn(message, IncompleteSaveWarning)


def check_target(
    target: Path, saved_as: str, overwrite: bool, config: dict[str, Any] | None = None
) -> None:
    """Refuse a place that cannot take a model, or where saving would lose something.

    Args:
        config: That of the new model, if it is made yet.
    """
    try:
        existing = next(p for p in (target.absolute(), *target.absolute().parents) if p.exists())
        if not existing.is_dir():
            raise StorageError(
                f"{existing} is a file, but a model is a folder. Choose another path."
            )
        holder = target.resolve().parent if target.exists() else existing
        if not os.access(holder, os.W_OK) or os.path.ismount(target.resolve()):
            raise StorageError(f"{target} cannot be written or replaced. Choose another folder.")
        earlier = surviving_folder(target)
        if not overwrite and earlier.exists() and (reason := _loss(earlier, saved_as, config)):
            raise refusal(target, reason)
    except OSError as error:
        raise StorageError(f"{target} cannot be used: {first_line(error)}.") from error


def _loss(folder: Path, saved_as: str, new: dict[str, Any] | None) -> str | None:
    """Why what is in a folder must be kept, if it must."""
    if all(entry.name.startswith(".") for entry in folder.iterdir()):
        return None
    if (old := _earlier(folder)) is None:
        return "holds files and is not a saved model"
    kind, wanted = (_KINDS.get(name, name) for name in (old["model"], saved_as))
    if kind != wanted:
        return f"holds a saved {kind}, and no {wanted}"
    if old.get(SEAL, seal_of(old)) != seal_of(old):
        return f"has a {CONFIG} that was edited"
    typed, kept = (METHODS[saved_as].given_names(migrate(one)) if one else {} for one in (old, new))
    # Within one audit, a person may change a name.
    is_same = new is not None and "identity" in new and new["identity"] == old.get("identity")
    lost = [n for at, n in typed.items() if n not in kept.values() and not (is_same and at in kept)]
    return f"holds names that a person gave, such as {quote(lost[0])}" if lost else None


def _earlier(folder: Path) -> dict[str, Any] | None:
    """The config of the model that is saved in a folder, if one is."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        config = read_config(folder)
        return config if config["format"] == FORMAT and config["model"] in METHODS else None
    return None


def discard(folder: Path) -> None:
    """Remove a saved model that `check_target` has passed. Other files in its folder are kept."""
    if _earlier(folder):
        for name in (WEIGHTS, CONFIG):
            (folder / name).unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()


def _config(model: Method) -> dict[str, Any]:
    backbone = model.network.backbone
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
