"""Detecting tensors of raw pixel values that the model needs to have normalised."""

from typing import NamedTuple

import torch
from torch import Tensor

from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import SetupError
from xbottleneck.data.dataset import Data
from xbottleneck.features.runner import Runner
from xbottleneck.models import Preprocessing
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.declaration import numbers_text
from xbottleneck.models.preprocessing import IMAGENET_MEAN, IMAGENET_STD
from xbottleneck.setup_check.contest import is_better
from xbottleneck.setup_check.labels import ComparableLabels, LabelScore

_ROWS_FOR_THE_RANGE, _MOST_ROWS = 16, 256
_USUAL = ((IMAGENET_MEAN, IMAGENET_STD), ((0.5,), (0.5,)), ((0.0,), (1.0,)), ((0.0,), (1 / 255,)))


class _Scale(NamedTuple):
    """Divides tensors by ``full``, and then normalises them."""

    full: float
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, x: Tensor) -> Tensor:
        mean, std = (x.new_tensor(one)[:, None, None] for one in (self.mean, self.std))
        return (x / self.full - mean) / std

    def __str__(self) -> str:
        step = f"Normalize with mean {numbers_text(self.mean)} and std {numbers_text(self.std)}"
        return f"division by 255 and {step}" if self.full > 1 else step


def pixel_range(data: Data) -> int | None:
    """1 or 255 if the inputs are image tensors with values from 0 to that number, else None."""
    inputs = data.inputs
    if len(inputs.tensor_shape or ()) != 3:
        return None
    rows = range(0, len(inputs), len(inputs) // _ROWS_FOR_THE_RANGE + 1)
    x = torch.stack([torch.as_tensor(inputs[row]) for row in rows])
    if not x.is_floating_point() or x.min() < 0 or x.max() > 255:
        return None
    return 1 if x.max() < 2 else 255


def require_normalised(classifier: FrozenClassifier, data: Data, device: DeviceLike) -> None:
    """Raise if the model is significantly more accurate once raw pixel values are normalised.

    A model that was trained on raw values, or that normalises them itself, passes.
    """
    backbone, full = classifier.backbone, pixel_range(data)
    if full is None or not backbone.source.declared.check or not data.is_labelled("all"):
        return
    runner, own = Runner(backbone, data.inputs), backbone.preprocessing
    plain = own if isinstance(own, Preprocessing) else own.nearest
    pairs = [*([(plain.mean, plain.std)] if plain else []), *_USUAL]
    scales = [_Scale(full, *pair) for pair in pairs if len(pair[0]) in (1, runner.shape[0])]
    with placed(classifier, device), torch.no_grad():
        count = classifier(runner.load(torch.tensor([0]))).shape[1]
        labels = ComparableLabels(data, classifier.names, count, classifier.task)
        if not labels.orders or not (rows := labels.balanced_rows[:_MOST_ROWS]):
            return

        def score(scale: _Scale) -> LabelScore:
            batches = runner.each(torch.tensor(rows), lambda _, x: classifier(scale(x)).cpu())
            logits = torch.cat(list(batches)).float()
            return labels.score(logits, rows, labels.best_order(logits, rows, labels.orders))

        given = score(_Scale(1, (0.0,), (1.0,)))
        if not is_better(labels.perfect(rows), given, 0):
            return
        scores = {scale: score(scale) for scale in dict.fromkeys(scales)}
    best = max(scores, key=lambda scale: scores[scale].accuracy)
    if is_better(scores[best], given, 0):
        raise SetupError(
            f"The data's tensors lie from 0 to {full} and are not normalised as the model needs. "
            f"Its accuracy on {len(rows)} labelled images is {given.accuracy:.0%} as they are, and "
            f"{scores[best].accuracy:.0%} after {best}. Add the normalisation that it was trained "
            "with; or pass the images with no transform, and the model's own preprocessing is "
            "used. To skip this check, pass check=False to xb.declare."
        )
