"""Only for loading: converts the configs and weights of earlier versions to the current format."""

import re
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from xbottleneck.api.legacy.evidence_surrogate import EvidenceSurrogate
from xbottleneck.api.legacy.nearest_judge import NearestJudge
from xbottleneck.api.legacy.sources import legacy_source
from xbottleneck.api.legacy.whole_images import KeptImages
from xbottleneck.api.saved_format import EXTRA, TRAINED_ON, crop_tensors
from xbottleneck.base.errors import warn
from xbottleneck.data.pictures import encode_picture
from xbottleneck.models import Backbone
from xbottleneck.models.declaration import PREPROCESSING, STORED
from xbottleneck.models.probing import probe_input, same_output
from xbottleneck.models.wrapped import CropFiles

Weights = dict[str, Tensor]

# The keys that later formats added, with the values that stand for their absence.
_ADDED: dict[str, Any] = {
    **dict.fromkeys(("label", "places", "inner", "data", "identity", "results", "shortcuts")),
    "calibration": None,
    **dict.fromkeys(("many_labels", "mimic", "knows_history", "is_worse"), False),
    "pattern_names": [],
    "verdict": "cannot tell",
    "reason": "It was repaired by an earlier version, which gave no verdict.",
    "declaration": {"legacy": True},
    "decoding": {"mode": "viewer", "bit_depth": 16},
    "origins": {
        "of": dict.fromkeys((*PREPROCESSING, "weights", "classes"), STORED),
        "check": "Unchecked: it was saved by an earlier version.",
        "is_settled": True,
    },
}
_RENAMED_IN_5 = {
    "dictionary.owners": "dictionary.class_indices",
    "dictionary.floors": "dictionary.min_cosine",
    "extra.having": "extra.rows_with_pattern",
}


def migrate(config: dict[str, Any]) -> dict[str, Any]:
    """Convert a config, and those of the models within it, to the current keys."""
    config = _ADDED | config
    config["declaration"] = {"unprobed": True} | config["declaration"]
    if config["declaration"].get("legacy"):
        config["declaration"] = {**config["declaration"], "output": "logits"}
    if config.get("backbone"):
        config["backbone"] = {"library": "timm", **config["backbone"]}
    if recipe := config.get("recipe"):
        # Every debate once saved the options of both judges, and ignored those of the other one.
        is_patterns = recipe["surrogate"] in ("patterns", "regions")
        ignored = ("distance", "hessian_weight") if is_patterns else ("names", "subject")
        config["recipe"] = {name: value for name, value in recipe.items() if name not in ignored}
    return config | {n: migrate(config[n]) for n in ("inner", "classifier") if config.get(n)}


def migrate_weights(config: dict[str, Any], weights: Weights) -> Weights:
    """Convert the saved tensors to their current names, and add any that are missing."""
    if config["format_version"] < 5:
        weights = _as_version_5(config, weights)
    rows, trained = (weights.get(EXTRA + name) for name in ("rows", "trained"))
    if rows is None or trained is None:
        return weights
    others = rows[~torch.isin(rows, trained)] if len(trained) else trained
    return {f"{EXTRA}held_out": others} | weights


def _as_version_5(config: dict[str, Any], weights: Weights) -> Weights:
    renamed = {}
    for name, tensor in weights.items():
        for old, new in _RENAMED_IN_5.items():
            name = name.replace(old, new)
        renamed[re.sub(r"^dictionary\.", EXTRA, name)] = tensor  # an audit's were weights
    nothing = torch.zeros(0, dtype=torch.long)
    weights = {TRAINED_ON: nothing, f"{EXTRA}trained": nothing} | renamed
    # Before version 4, a repaired classifier's training images were saved as the repair's own.
    seen = weights[TRAINED_ON] if config["model"] == "repaired" else nothing
    return {f"{EXTRA}seen": seen} | _compressed_gallery(weights) | weights


def _compressed_gallery(weights: Weights) -> Weights:
    """Before version 4, a debate's crops were raw pixels. They are taken out of ``weights``."""
    if "gallery.crops" not in weights:
        return {}
    pixels, index = weights.pop("gallery.crops").numpy(), weights.pop("gallery.index")
    crops: CropFiles = {}
    for feature, rank in (index >= 0).nonzero().tolist():
        crop = Image.fromarray(pixels[int(index[feature, rank])])
        crops.setdefault(feature, []).append(encode_picture(crop, None))
    return crop_tensors(crops)


def declaration_fields(config: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a saved `Declaration`."""
    fields = config["declaration"]
    return fields | {"legacy": legacy_source if fields.get("legacy") else None}


def legacy_parts(config: dict[str, Any], extra: Weights) -> dict[str, Any]:
    """`Saved.legacy`: an old debate's type of judge, or an old audit's whole images."""
    if config["model"] == "audit":
        return {"whole_images": KeptImages.saved(config, extra)}
    surrogate = config.get("recipe", {}).get("surrogate")
    if surrogate == "patterns" and config["shortcuts"] is None:
        return {"judge": NearestJudge}
    return {"judge": EvidenceSurrogate} if surrogate == "evidence" else {}


def took_logs_for_logits(config: dict[str, Any], backbone: Backbone) -> bool:
    """Whether log-probabilities were treated as logits in fitting, as they were before format 4."""
    wiring = backbone.source.wiring
    is_log = wiring is not None and str(wiring.activation.name).startswith("log_")
    return is_log and config["format_version"] < 4


def warn_if_misread(folder: Path, then: Backbone) -> None:
    """Warn if an earlier version explained other logits than the model's, or took a wrong map."""
    if not then.source.declared.legacy:
        return
    now = Backbone(then.net, then.input_shape)
    x = probe_input(then.input_shape or ())
    with torch.no_grad():
        if now.tap(x) and all(
            map(same_output, now.outputs_and_map(x, True), then.outputs_and_map(x, True))
        ):
            return
    warn(
        f"{folder} was saved by a version that misread this model's output or its feature map. It "
        "opens as it was saved, but do not trust it: wrap and fit the model again."
    )
