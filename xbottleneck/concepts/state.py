"""The record of names, preprocessing and `fit` results in a concept model's ``state_dict``.

The record is JSON, stored as a tensor of bytes so that safetensors can hold it. Its length does not
change during the user's loop, since moving averages copy a ``state_dict`` entry by entry.
"""

import dataclasses
import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import StorageError
from xbottleneck.base.text import key, quote, quote_all
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.schema import Concept, Concepts
from xbottleneck.models import saved_transforms
from xbottleneck.models.declaration import DECLARED, PREPROCESSING, Origins
from xbottleneck.models.preprocessing import Decoding
from xbottleneck.models.task import are_unnamed, task_of
from xbottleneck.models.transform import Pipeline, Transform, does_as

_RECORD, _VERSION = "_extra_state", 1
# Bytes kept for the part of the record that a loop changes.
_ROOM = 128

Record = dict[str, Any]


class RecordedNetwork(ConceptNetwork):
    """A network whose ``state_dict`` carries its names and its preprocessing."""

    not_weights = (*ConceptNetwork.not_weights, _RECORD)

    def get_extra_state(self) -> Tensor:
        backbone = self.backbone
        steady = {
            "version": _VERSION,
            **self._schema,
            "form": self._form,
            "preprocessing": saved_transforms.describe(backbone.preprocessing),
            "decoding": dataclasses.asdict(backbone.decoding),
            # The backbone's own buffer says whether a loop has used other tensors.
            "origins": dataclasses.asdict(backbone.recorded_origins),
            "validation": self._validation,
            "trained_on": self.trained_on.numpy().astype("<i8").tobytes().hex(),
        }
        changing = {"input_shape": backbone.input_shape, "trained": self.is_trained}
        text = f"[{json.dumps(steady, default=float)}, {json.dumps(changing):{_ROOM}}]"
        # As int32 the bytes do not overflow when several checkpoints are summed for an average.
        return torch.from_numpy(np.frombuffer(text.encode(), np.uint8).astype(np.int32))

    def set_extra_state(self, state: Tensor) -> None:
        """The record is read before any weight is copied, so nothing is left to do here."""

    @property
    def _schema(self) -> Record:
        """The entries that the record shares with a saved model's config."""
        return {
            "concepts": [dataclasses.asdict(concept) for concept in self.concepts],
            "classes": self.classes,
            "classes_settled": self.classes_settled,
            "many_labels": self.many_labels,
        }

    @property
    def _form(self) -> Record:
        return {"head": self.kind, "places": self.places, "mimic": self.mimic}

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        has_head = any(name.startswith(f"{prefix}head.") for name in state)
        given, marks = state.get(prefix + _RECORD), dict[str, Tensor | None]()
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            record = _read(given) if has_head and given is not None else None
            if record is not None:
                self._take(record, state, f"{prefix}backbone.foreign_tensors")
            if has_head and (saved := state.get(f"{prefix}scaler.mean")) is not None:
                self._suit_width(len(saved))
            if has_head and hasattr(self, "head"):
                self.make_room(state, prefix)
            if record is not None:
                self._take_training(record, state, f"{prefix}head.")
            elif has_head:  # with no record, assume that every concept was supervised
                marks = {"taught": torch.ones_like(self.taught)}
        marks = {"own_loop": self.own_loop, "taught": self.taught, _RECORD: None} | marks
        for name, value in marks.items():
            if not has_head or prefix + name not in state:
                state[prefix + name] = value
        super()._load_from_state_dict(state, prefix, *rest)

    def _take(self, record: Record, state: dict[str, Any], flag: str) -> None:
        """Adopt the settings that the wrapper left open. Conflicts are refused before that."""
        concepts, classes = self._names(record)
        backbone, origins = self.backbone, Origins(**record["origins"])
        shape, is_foreign = record["input_shape"], bool(state.get(flag, 0))
        if _is_declared(backbone.origins) and backbone.origins.reads_images:
            if not is_foreign and _is_settled(origins):
                self._require_same_pixels(record["preprocessing"])
            if is_foreign and shape is not None:  # the user may now have said how they were made
                backbone.note_training(shape)
            state[flag] = backbone.foreign_tensors
        elif shape is not None:
            backbone.adopt(saved_transforms.build(record["preprocessing"]), shape)
            backbone.origins = origins
        backbone.decoding = backbone.source.declared.decoding.over(Decoding(**record["decoding"]))
        is_same = concepts == self.concepts and len(classes) == self.num_classes
        self.concepts, self.classes, self.task = concepts, classes, task_of(record["many_labels"])
        self.classes_settled |= record["classes_settled"]
        if not (is_same and hasattr(self, "head")):
            self._rebuild_head()

    def _names(self, record: Record) -> tuple[Concepts, list[str]]:
        for name, own in self._form.items():
            if record["form"][name] != own:
                raise _refusal(name, quote(record["form"][name]), quote(own))
        concepts = Concepts([Concept(**one) for one in record["concepts"]])
        classes = record["classes"]
        if self.concepts.is_unnamed or concepts.is_unnamed:
            is_same = len(self.concepts.slots) == len(concepts.slots)
        else:
            is_same = _keys(self.concepts.slots) == _keys(concepts.slots)
        if not is_same:
            raise _refusal("concepts", *_differences(concepts.slots, self.concepts.slots))
        if are_unnamed(self.classes) or are_unnamed(classes):
            is_same = len(self.classes) == len(classes) or not self.classes_settled
        else:
            is_same = _keys(self.classes) == _keys(classes)
        if not is_same:
            raise _refusal("classes", *_differences(classes, self.classes))
        return (
            concepts if self.concepts.is_unnamed else self.concepts,
            classes if are_unnamed(self.classes) else self.classes,
        )

    def _require_same_pixels(self, saved: Record) -> None:
        own = self.backbone.preprocessing
        if json.loads(json.dumps(saved_transforms.describe(own))) == saved:
            return
        with suppress(StorageError):
            if does_as(saved_transforms.build(saved, _function(own, saved)), own):
                return
        raise StorageError(
            "This state_dict is of a model that reads images in another way than you declared for "
            "this one. Wrap without preprocessing= to read them as it did. To train it on other "
            f"pixels, load its weights alone: remove the key {quote(_RECORD)} first."
        )

    def _suit_width(self, saved: int) -> None:
        """Accept a head from an earlier version, which read a custom model's final output."""
        backbone, shape = self.backbone, self.backbone.input_shape
        if shape is None or saved == len(self.scaler.mean) or backbone.source.declared.unprobed:
            return
        declared = backbone.source.declared
        for unprobed in (True, False):
            backbone.source.declared = replace(declared, unprobed=unprobed)
            backbone.measure(shape)
            self._rebuild_head()
            if saved == len(self.scaler.mean):
                return

    def _rebuild_head(self) -> None:
        """Reshape the existing parameters in place, since an optimiser may hold them already."""
        earlier = dict(self.head.named_parameters()) if hasattr(self, "head") else {}
        self.reset_head()
        for name, weight in list(self.head.named_parameters()):
            if name in earlier:
                holder, _, own = name.rpartition(".")
                earlier[name].data, earlier[name].grad = weight.data, None
                setattr(self.head.get_submodule(holder), own, earlier[name])

    def _take_training(self, record: Record, state: dict[str, Any], prefix: str) -> None:
        self._fitted, self._validation = record["trained"], record["validation"]
        ids = np.frombuffer(bytes.fromhex(record["trained_on"]), "<i8")
        self.trained_on = torch.from_numpy(ids.astype(np.int64))
        weights = [state.get(prefix + name, own) for name, own in self.head.named_parameters()]
        self._initial = self.sample_of(weights).to(self._initial)


def _read(given: Tensor) -> Record:
    try:
        steady, changing = json.loads(given.float().round().byte().cpu().numpy().tobytes())
    except (TypeError, ValueError) as error:
        raise StorageError(
            f"The entry {quote(_RECORD)} of this state_dict is damaged. It holds text, so it "
            "cannot be averaged over different models. Take it from one of them."
        ) from error
    if steady["version"] > _VERSION:
        raise StorageError("This state_dict is from a newer version. Upgrade xbottleneck.")
    return steady | changing


def _is_declared(origins: Origins) -> bool:
    return any(origins[name] == DECLARED for name in PREPROCESSING if name != "input_size")


def _is_settled(origins: Origins) -> bool:
    """Whether the model was trained with its preprocessing, which is then not just a guess."""
    return origins.reads_images and (origins.is_settled or _is_declared(origins))


def _function(own: Pipeline, saved: Record) -> Any:
    """The function to use for a saved transform that is the user's own code, if it is one."""
    if not saved_transforms.needs_code(saved):
        return None
    return own.function if isinstance(own, Transform) else own


def _keys(names: list[str]) -> list[str]:
    return list(map(key, names))


def _differences(saved: list[str], own: list[str]) -> tuple[str, str]:
    """Both lists as text, starting from the first name in which they differ."""
    pairs = enumerate(zip(_keys(saved), _keys(own), strict=False))
    at = next((at for at, (first, second) in pairs if first != second), 0)
    first, second = ("…, " * bool(at) + quote_all(names[at:]) for names in (saved, own))
    return first, second


def _refusal(what: str, saved: str, own: str) -> StorageError:
    return StorageError(
        f"This state_dict is of a model with the {what} {saved}, but this model has {own}. "
        f"Wrap it with the same {what}, in the same order."
    )
