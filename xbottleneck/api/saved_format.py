"""The two files of a saved model: finding, writing and reading them, with their checksums."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from xbottleneck.base.changes import Transaction
from xbottleneck.base.errors import StorageError, XBottleneckError, first_line, parse_json
from xbottleneck.base.files import surviving_folder
from xbottleneck.base.version import __version__
from xbottleneck.models.wrapped import CropFiles

FORMAT, FORMAT_VERSION = "xbottleneck", 7
CONFIG, WEIGHTS = "config.json", "model.safetensors"
HUB_PREFIX = "hf-hub:"
# The tensor that holds the backbone's embedding of a fixed input.
PROBE = "probe"
# The tensor that holds the `content_ids` of the files that the model was trained on.
TRAINED_ON = "trained_on"
# The prefix of a method's other tensors.
EXTRA = "extra."
# The config's key for the checksum of all its other keys, which reveals an edit.
SEAL = "config_sha256"
# A user replaces that checksum with this word to say that an edit is intended.
EDITED = "edited"
COPY_AGAIN = "Copy or save the model again."
_FIRST_SEALED_VERSION = 5


def local_folder(path: str, names: list[str]) -> Path:
    """The folder to read. For ``hf-hub:owner/name[@revision]``, the named files are downloaded."""
    if path.startswith(HUB_PREFIX):
        repo_id, _, revision = path.removeprefix(HUB_PREFIX).partition("@")
        with hub_errors(f"download {path}"):
            path = huggingface_hub.snapshot_download(
                repo_id, revision=revision or None, allow_patterns=names
            )
    return surviving_folder(Path(path).expanduser())


@contextmanager
def hub_errors(action: str) -> Iterator[None]:
    try:
        yield
    except (XBottleneckError, Warning):
        raise
    except Exception as error:  # the Hub's errors and its HTTP client's share no base class
        raise StorageError(
            f"Could not {action}: {first_line(error)}. Check the name, the network and your token."
        ) from error


def write_files(
    change: Transaction, folder: Path, config: dict[str, Any], weights: dict[str, Tensor]
) -> None:
    """Draft both files as part of a change. The checksums are added to ``config``."""
    weights_file, config_file = (change.draft(folder / name) for name in (WEIGHTS, CONFIG))
    safetensors.torch.save_file(weights, weights_file)
    with weights_file.open("rb") as handle:
        config["weights_sha256"] = hashlib.file_digest(handle, "sha256").hexdigest()
    config[SEAL] = _seal_of(json.loads(_as_json(config)))
    config_file.write_text(_as_json(config), "utf-8", "backslashreplace")
    shutil.copymode(config_file, weights_file)


def _as_json(config: dict[str, Any]) -> str:
    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise StorageError(
            f"The options cannot be saved, because {value!r} is not a JSON value. "
            "Use numbers, text, lists and dicts."
        )

    return json.dumps(config, indent=2, ensure_ascii=False, default=plain) + "\n"


def _seal_of(config: dict[str, Any]) -> str:
    rest = {name: value for name, value in config.items() if name != SEAL}
    return hashlib.sha256(json.dumps(rest).encode()).hexdigest()


def is_edited(config: dict[str, Any]) -> bool:
    """Whether a config's values differ from those saved. Spacing and line endings do not count."""
    if SEAL not in config:
        return config.get("format_version") not in range(_FIRST_SEALED_VERSION)
    return config[SEAL] != _seal_of(config)


def peek_config(folder: Path) -> dict[str, Any]:
    """A folder's config.json, unchecked and from any library. It is empty if it cannot be read."""
    with suppress(OSError, ValueError, TypeError):
        return dict(parse_json((folder / CONFIG).read_bytes()))
    return {}


def read_config(folder: Path) -> dict[str, Any]:
    """The config of a saved model. A missing, damaged or newer one is a `StorageError`."""
    file = folder / CONFIG
    if not file.is_file():
        state = f"has no {CONFIG}" if folder.is_dir() else "is not a folder"
        state = state if folder.exists() else "does not exist"
        raise StorageError(f"{folder} {state}. Give the folder that xb.save or `fit --out` wrote.")
    try:
        config = parse_json(file.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(
            f"{file} is truncated or damaged ({first_line(error)}). {COPY_AGAIN}"
        ) from error
    if not isinstance(config, dict) or config.get("format") != FORMAT:
        raise StorageError(f"{file} is not from xbottleneck. Give the folder that xb.save wrote.")
    version = config.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise StorageError(f"{file} has no valid format_version. {COPY_AGAIN}")
    if version > FORMAT_VERSION:
        raise StorageError(
            f"{file} is in format version {version}, from xbottleneck "
            f"{config.get('library_version')}, which is newer than this one ({__version__}, format "
            f"{FORMAT_VERSION}). Upgrade xbottleneck."
        )
    if is_edited(config) and config.get(SEAL) != EDITED:
        raise StorageError(
            f"{file} has changed since it was saved: its checksum is wrong. {COPY_AGAIN} If you "
            f'edited it on purpose, set "{SEAL}" in it to "{EDITED}".'
        )
    return config


def read_weights(folder: Path, expected: str) -> dict[str, Tensor]:
    file = folder / WEIGHTS
    try:
        # The file is read and not mapped, since Windows cannot replace a file that is mapped.
        content = file.read_bytes()
        if hashlib.sha256(content).hexdigest() == expected:
            return safetensors.torch.load(content)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"{file} cannot be read: {first_line(error)}. {COPY_AGAIN}") from error
    raise StorageError(f"{file} is truncated or damaged: its checksum is wrong. {COPY_AGAIN}")


def crop_tensors(crops: CropFiles) -> dict[str, Tensor]:
    """Pack crops as tensors: their bytes end to end, and each one's end and pattern."""
    files = [file for own in crops.values() for file in own]
    owners = [owner for owner, own in crops.items() for _ in own]
    return {
        "crops.owners": torch.tensor(owners, dtype=torch.long),
        "crops.ends": torch.tensor(list(map(len, files)), dtype=torch.long).cumsum(0),
        "crops.bytes": torch.from_numpy(np.frombuffer(b"".join(files), np.uint8).copy()),
    }


def take_crops(weights: dict[str, Tensor]) -> CropFiles:
    """Unpack what `crop_tensors` packed, and remove those tensors from ``weights``."""
    crops: CropFiles = {}
    if "crops.bytes" in weights:
        content = weights.pop("crops.bytes").numpy().tobytes()
        spans = itertools.pairwise([0, *weights.pop("crops.ends").tolist()])
        for owner, (start, end) in zip(weights.pop("crops.owners").tolist(), spans, strict=True):
            crops.setdefault(owner, []).append(content[start:end])
    return crops
