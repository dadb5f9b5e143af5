"""One explainer's maps of a few images: what a metric of maps receives."""

import copy
import time
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.base.errors import NotApplicable
from xbottleneck.saliency.gradients import at_once
from xbottleneck.saliency.results import Maps


class MapTrial:
    """Tensors are on the model's device. A metric returns B values, NaN where it has none.

    Attributes:
        score: The model being explained: from a batch to its class logits.
        x: B×C×H×W inputs.
        target: B: the classes that the model predicts.
        maps: B×H×W.
        completeness_error: B, or None.
        seconds: What the maps took, in all.
        is_first: Whether these are the first images, for a metric too slow to run on all.
    """

    kinds, subject = ("maps",), "saliency maps"

    def __init__(
        self,
        explain: Callable[[FrozenClassifier, Tensor, Tensor], Maps],
        score: FrozenClassifier,
        x: Tensor,
        masks: Tensor,
        seed: int,
        is_first: bool,
    ) -> None:
        self.score, self.x, self.seed, self.is_first = score, x, seed, is_first
        self._explain, self._masks = explain, masks
        self.target = self.logits(x).argmax(1)
        started = time.perf_counter()
        found = explain(score, x, self.target)
        self.maps, self.completeness_error = found.maps, found.completeness_error
        self.misses = found.misses
        float(self.maps.sum())  # waits for an accelerator to finish
        self.seconds = time.perf_counter() - started

    def logits(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            parts = x.split(2 * at_once(x))
            return torch.cat([self.score(self.score.backbone.arrange(p)) for p in parts]).float()

    def probability(self, x: Tensor) -> Tensor:
        """B: of each target, for B altered inputs."""
        with torch.no_grad():
            logits = torch.cat([self.score.quickly(part) for part in x.split(2 * at_once(x))])
        return self.score.probabilities(logits).gather(1, self.target[:, None])[:, 0]

    def explain(
        self,
        score: FrozenClassifier | None = None,
        count: int | None = None,
        x: Tensor | None = None,
    ) -> Tensor:
        """The maps again: for another model, of the first ``count`` inputs, or of altered ones."""
        x = self.x if x is None else x
        return self._explain(score or self.score, x[:count], self.target[:count])[0]

    @property
    def masks(self) -> Tensor:
        """B×H×W: true on the object; all false for an image with no box or mask."""
        if not self._masks.any():
            raise NotApplicable("the data has no boxes or masks")
        return self._masks

    @cached_property
    def ranks(self) -> Tensor:
        """B×H×W: each pixel's place from 0, the most important, to 1. Ties fall at random."""
        flat = self.maps.flatten(1)
        generator = torch.Generator().manual_seed(self.seed)
        shuffle = torch.randperm(flat.shape[1], generator=generator).to(flat.device)
        order = shuffle[flat[:, shuffle].argsort(dim=1, descending=True, stable=True)]
        return order.argsort(1).view(self.maps.shape) / flat.shape[1]

    def scrambled(self) -> FrozenClassifier:
        """The same model with the weights of each of its backbone's layers shuffled."""
        scrambled, generator = copy.deepcopy(self.score), torch.Generator().manual_seed(self.seed)
        for weight in (weight for weight in scrambled.backbone.parameters() if weight.ndim > 1):
            order = torch.randperm(weight.numel(), generator=generator).to(weight.device)
            weight.copy_(weight.flatten()[order].view(weight.shape))
        return scrambled
