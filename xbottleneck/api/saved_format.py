"""What the writer and the reader must agree on."""

import hashlib
import itertools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import parse_json
from xbottleneck.models.wrapped import CropFiles

FORMAT = "xbottleneck"
FORMAT_VERSION = 6
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
# Stored beside the weights: the backbone's embedding of a fixed input.
PROBE = "probe"
# Likewise: the `content_ids` of the files that the model was trained on.
TRAINED_ON = "trained_on"
# Begins the name of each of a method's other tensors.
EXTRA = "extra."
# In the config: the checksum of all else in it, by which an edit shows.
SEAL = "config_sha256"
# A person puts this in its place to say that an edit is meant.
EDITED = "edited"
_FIRST_SEALED_VERSION = 5


def read_config(folder: Path) -> Any:
    return parse_json((folder / CONFIG).read_bytes())


def seal_of(config: dict[str, Any]) -> str:
    rest = {name: value for name, value in config.items() if name != SEAL}
    return hashlib.sha256(json.dumps(rest).encode()).hexdigest()


def is_edited(config: dict[str, Any]) -> bool:
    """The seal is of the values, so spacing and line endings do not count."""
    if SEAL not in config:
        return config.get("format_version") not in range(_FIRST_SEALED_VERSION)
    return config[SEAL] != seal_of(config)


def crop_tensors(crops: CropFiles) -> dict[str, Tensor]:
    """The files end to end, with where each ends and whose it is."""
    files = [file for own in crops.values() for file in own]
    owners = [owner for owner, own in crops.items() for _ in own]
    return {
        "crops.owners": torch.tensor(owners, dtype=torch.long),
        "crops.ends": torch.tensor(list(map(len, files)), dtype=torch.long).cumsum(0),
        "crops.bytes": torch.from_numpy(np.frombuffer(b"".join(files), np.uint8).copy()),
    }


def take_crops(weights: dict[str, Tensor]) -> CropFiles:
    """They are taken out of ``weights``."""
    crops: CropFiles = {}
    if "crops.bytes" in weights:
        content = weights.pop("crops.bytes").numpy().tobytes()
        spans = itertools.pairwise([0, *weights.pop("crops.ends").tolist()])
        for owner, (start, end) in zip(weights.pop("crops.owners").tolist(), spans, strict=True):
            crops.setdefault(owner, []).append(content[start:end])
    return crops


def checksum(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
