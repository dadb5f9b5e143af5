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

from xbottleneck import parallel, registry
from xbottleneck.atomic import replacing_folder
from xbottleneck.backbone import blueprint
from xbottleneck.bottlenecks.model import Classifier, ConceptModel, require_model
from xbottleneck.debate.model import Debater
from xbottleneck.errors import StorageError, first_line, warn
from xbottleneck.storage.debates import describe_debate
from xbottleneck.storage.folder import CONFIG, FORMAT, FORMAT_VERSION, PROBE, WEIGHTS, checksum
from xbottleneck.version import __version__


def save(model: ConceptModel | Debater, path: str | os.PathLike[str]) -> Path:
    """Write a model, backbone and all, to a folder that `load` opens with no network.

    A model already saved there is replaced only once the new one is whole. Other files in the
    folder are kept. Returns the folder.
    """
    shape = (model if isinstance(model, Debater) else require_model(model)).backbone.input_shape
    if shape is None:
        raise StorageError("This model has not seen an input yet, so it has no head. Fit it first.")
    target = Path(path).expanduser()
    parallel.from_first(lambda: _write(model, shape, target))
    return target


def _write(model: ConceptModel | Debater, shape: tuple[int, ...], target: Path) -> None:
    check_target(target)
    config = _config(model)
    # Copies, because safetensors refuses weights that share memory.
    weights = {name: value.cpu().contiguous().clone() for name, value in model.state_dict().items()}
    weights[PROBE] = model.backbone.probe(shape).contiguous()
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
            "The backbone cannot be rebuilt from a timm name and arguments. Its weights are saved, "
            "but xb.load will need backbone=, a model made the same way."
        )
    if (config.get("classifier") or config).get("head", {}).get("predictor") == "custom":
        warn("The predictor's weights are saved but not its code, so xb.load will need predictor=.")


def check_target(target: Path) -> None:
    """Refuse a place that cannot take a model, or where saving would overwrite something else."""
    try:
        existing = next(p for p in (target.absolute(), *target.absolute().parents) if p.exists())
        if not existing.is_dir():
            raise StorageError(
                f"{existing} is a file, but a model is a folder. Choose another path."
            )
        holder = target.resolve().parent if target.exists() else existing
        if not os.access(holder, os.W_OK) or target.resolve().is_mount():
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


def _config(model: ConceptModel | Debater) -> dict[str, Any]:
    backbone = model.backbone
    config = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "library_version": __version__,
        "backbone": blueprint.describe(backbone),
        "input_shape": backbone.input_shape,
        "dtype": str(backbone.dtype).removeprefix("torch."),
        "preprocessing": dataclasses.asdict(backbone.preprocessing),
    }
    if not isinstance(model, Debater):
        return config | _describe_head(model)
    head = None if model.classifier.has_own_head else _describe_head(model.classifier.model)
    return config | describe_debate(model) | {"classifier": head}


def _describe_head(model: ConceptModel) -> dict[str, Any]:
    template, plain = model.predictor_template, isinstance(model, Classifier)
    return {
        "model": "classifier" if plain else "concepts",
        "concepts": [dataclasses.asdict(concept) for concept in model.concepts],
        "classes": model.classes,
        "classes_settled": model.classes_settled,
        "head": {
            "kind": model.kind,
            "package": FORMAT
            if plain
            else registry.installed().get("bottlenecks", model.kind).package,
            "options": model.options,
            "predictor": "custom" if callable(template) else template,
        },
        "trained": model.is_trained,
        "validation": model.validation,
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
