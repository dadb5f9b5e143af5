"""What the writer and the reader must agree on."""

import hashlib
from pathlib import Path

FORMAT = "xbottleneck"
FORMAT_VERSION = 4
CONFIG = "config.json"
WEIGHTS = "model.safetensors"
# Stored beside the weights: the backbone's embedding of a fixed input.
PROBE = "probe"
# Likewise: the `content_ids` of the files that the model was trained on.
TRAINED_ON = "trained_on"
# Begins the name of each of a method's other tensors.
EXTRA = "extra."


def checksum(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
