"""Reusing a model's probed copy from one call to the next.

Copying and probing a model costs several passes, which is more than one Grad-CAM. So the copy's
modules are kept for as long as the model is alive and unchanged. The copy keeps no weights. During
a call it reads the model's own, and it is lent to one thread at a time.
"""

import inspect
import io
import pickle
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from xbottleneck.base.devices import DeviceLike, choose_device, device_of
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import copy_of
from xbottleneck.models.sources import unwrap
from xbottleneck.models.wrapped import as_model


class _Kept(NamedTuple):
    signature: bytes
    classifier: FrozenClassifier
    weights: list[Tensor]


_kept, _lock = WeakIdKeyDictionary(), threading.Lock()


@contextmanager
def borrowed(
    model: Any, shape: Sequence[int] | None, device: DeviceLike, reads_only: bool
) -> Iterator[FrozenClassifier]:
    """Yield `FrozenClassifier.copying` of a model, on a device. It is valid only inside the block.

    Args:
        reads_only: Whether the block is known to leave the classifier as it is. If not, it gets
            weights of its own, so that it cannot change the user's.
    """
    net, declared = unwrap(as_model(model))
    theirs = _weights(net)
    forward = inspect.getattr_static(type(net), "forward")
    signature = _signature((net, declared, forward, shape), theirs)
    with _lock:
        kept = _kept.pop(net, None)
    if kept is None or kept.signature != signature:
        classifier = FrozenClassifier.copying(model, shape, keep_holder=True)
        ours = _weights(classifier.holder or classifier.wrapped or classifier.backbone.net)
        if signature is None or not _may_share(classifier, ours, theirs):
            yield classifier.to(choose_device(device, classifier))
            return
        kept = _Kept(signature, classifier, ours)
    for own, weight in zip(kept.weights, theirs, strict=True):
        own.data = weight.data
    classifier, chosen = kept.classifier, choose_device(device, kept.classifier)
    if not reads_only or chosen != device_of(classifier):
        classifier = copy_of(classifier).to(chosen)
        classifier.backbone.share_findings(kept.classifier.backbone)
    yield classifier
    kept.classifier.forget_quick_copies()
    for own in kept.weights:
        own.data = own.new_empty(0)
    with _lock:
        _kept[net] = kept


def _weights(net: nn.Module) -> list[Tensor]:
    return [*net.parameters(), *net.buffers()]


def _may_share(classifier: FrozenClassifier, ours: list[Tensor], theirs: list[Tensor]) -> bool:
    """Whether the copy's weights equal the model's, also after a pass that might write to them."""
    if classifier.backbone.input_shape is None or len(ours) != len(theirs):
        return False
    classifier.backbone.probe(classifier.backbone.input_shape)
    return all(map(torch.equal, ours, theirs))


class _Signer(pickle.Pickler):
    """Writes all that a deep copy would hold, but the values of the weights. It is never read."""

    def __init__(self, file: io.BytesIO, weights: list[Tensor]) -> None:
        super().__init__(file)
        self._weights = set(map(id, weights))

    def reducer_override(self, part: Any) -> Any:
        if id(part) in self._weights:
            about = (*part.shape, id(part.dtype), part.get_device(), part._version)
            return tuple, (about,)
        if isinstance(part, nn.Module):  # most of its attributes are empty tables of hooks
            own = {name: v for name, v in vars(part).items() if not isinstance(v, dict) or v}
            return tuple, ((id(type(part)),),), own
        if isinstance(part, type | FunctionType) and part is not tuple:
            return tuple, ((id(part),),)  # the copy holds it too, so its id cannot be reused
        return NotImplemented


def _signature(model: object, weights: list[Tensor]) -> bytes | None:
    """Bytes that change whenever the model does, or None if the model cannot be described."""
    try:
        _Signer(file := io.BytesIO(), weights).dump(model)
    except Exception:
        return None
    return file.getvalue()
