"""Checkpoints of a training run, so that the same call resumes after the process is killed.

Each stage restores its own weights, optimiser and random generators. The work between two stages is
determined by the seed and the earlier stages, so a resumed run repeats it.
"""

import hashlib
import json
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from xbottleneck.base import parallel
from xbottleneck.base.changes import replacing_file
from xbottleneck.base.errors import first_line, warn
from xbottleneck.base.version import __version__
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Tensors, digest
from xbottleneck.models.probing import weights_of

_SECONDS_BETWEEN = 10.0


def run_name(model: nn.Module, data: Data, *settings: object) -> str:
    """A hash of everything that affects the run's result."""
    about = __version__, torch.__version__, parallel.count(), data.concepts.slots, data.classes
    state = hashlib.sha256(repr((about, settings, model)).encode(errors="backslashreplace"))
    parts = [*weights_of(model).values(), data.labels, data.concept_values, *data.splits.values()]
    if isinstance(data.inputs, Tensors):
        parts += data.inputs.tensor.split(1024)
    else:
        for row in range(len(data)):
            state.update(data.inputs.stamp(row))
    for part in (part for part in parts if isinstance(part, Tensor)):
        state.update(digest("", part))
    return state.hexdigest()[:32]


class Checkpoints:
    """The checkpoints of one run, a file for each stage. With no folder, nothing is saved."""

    def __init__(self, folder: Path | None) -> None:
        self._folder, self._written, self._is_started = folder, time.monotonic(), False
        self._writable = folder is not None and parallel.rank() == 0

    def _file(self, stage: str) -> Path:
        assert self._folder is not None
        return self._folder / f"{stage}.safetensors"

    def read(self, stage: str) -> dict[str, Any] | None:
        def read() -> Any:
            try:
                with safe_open(self._file(stage), "pt") as file:
                    tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
                    notes = file.metadata()
                if notes["checksum"] == _checksum(notes["state"], tensors):
                    return _unpacked(json.loads(notes["state"]), tensors)
            except FileNotFoundError:
                return None
            except (OSError, SafetensorError, KeyError, TypeError):
                pass
            warn(f"The checkpoint {self._file(stage)} is damaged, so that stage starts again.")
            return None

        return None if self._folder is None else parallel.from_first(read)

    def is_due(self, is_last: bool) -> bool:
        """Whether to write a checkpoint now. A run of a few seconds writes none."""
        is_time = time.monotonic() - self._written >= _SECONDS_BETWEEN
        return self._writable and (is_time or (is_last and self._is_started))

    def write(self, stage: str, state: dict[str, Any]) -> None:
        tensors: dict[str, Tensor] = {}
        text = json.dumps(_packed(state, tensors))
        try:
            with replacing_file(self._file(stage)) as draft:
                save_file(tensors, draft, {"state": text, "checksum": _checksum(text, tensors)})
        except (OSError, SafetensorError) as error:
            self._writable = False
            warn(
                f"Checkpoints cannot be written to {self._folder} ({first_line(error)}). Training "
                "continues, but its progress from here would be lost in a crash."
            )
        self._written, self._is_started = time.monotonic(), True

    def discard(self) -> None:
        if self._folder is not None and parallel.rank() == 0:
            shutil.rmtree(self._folder, ignore_errors=True)


def _checksum(text: str, tensors: dict[str, Tensor]) -> str:
    parts = (digest(name, tensors[name]) for name in sorted(tensors))
    return hashlib.sha256(text.encode() + b"".join(parts)).hexdigest()


def _packed(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Convert to JSON, moving tensors into ``tensors``. Tuples and integer keys are preserved."""
    if isinstance(value, Tensor):
        tensors[name := str(len(tensors))] = value.detach().cpu().contiguous().clone()
        return {"tensor": name}
    if isinstance(value, dict):
        return {"dict": [[key, _packed(one, tensors)] for key, one in value.items()]}
    if isinstance(value, list | tuple):
        return {type(value).__name__: [_packed(one, tensors) for one in value]}
    return value.item() if hasattr(value, "item") else value


def _unpacked(value: Any, tensors: dict[str, Tensor]) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "dict":
        return {key: _unpacked(one, tensors) for key, one in content}
    items = [_unpacked(one, tensors) for one in content]
    return tuple(items) if kind == "tuple" else items
