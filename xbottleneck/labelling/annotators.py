"""The annotator interface, and the built-in annotator, which uses an image-text model."""

import os
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base import registry
from xbottleneck.base.errors import PluginError, blaming
from xbottleneck.base.registry import ChoiceLike, choose, make
from xbottleneck.base.text import quote, shape_text
from xbottleneck.data.inputs import Inputs
from xbottleneck.data.schema import Concepts, SlotLayout
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.image_text import SIGLIP, Embedder, ImageText, ImageTextLike

AnnotatorLike = ChoiceLike | ImageTextLike
# A logit is _SHARPNESS times a standardised score. A yes/no concept is taken to be present from
# _THRESHOLD deviations above the mean, as most are absent from most images.
_SHARPNESS, _THRESHOLD = 2.0, 0.5


@dataclass(frozen=True, eq=False)
class Query:
    """The images and concepts that an annotator is asked to label.

    Attributes:
        images: ``images[i]`` is a PIL image, and ``len(images)`` is N.
        concepts: The concepts. Each yes/no concept has one of the k slots.
        texts: For each slot, its phrasings, put into the templates.
        neutral: The templates with no phrase in them.
        device, cache, progress: The arguments of `annotate`.
    """

    images: Inputs
    concepts: Concepts
    texts: list[list[str]]
    neutral: list[str]
    device: torch.device
    cache: CacheLike
    progress: bool


class Annotator(Protocol):
    """A callable that labels concepts in images. An annotator's factory returns one."""

    def __call__(self, query: Query, /) -> Tensor:
        """N×k probabilities, NaN for "cannot tell". A categorical concept's sum to 1."""
        ...


class ImageTextAnnotator:
    """How well an image fits a concept's words, by SigLIP or another image-text model."""

    def __init__(self, model: ImageTextLike = SIGLIP) -> None:
        self._given = model
        self._loaded: tuple[Inputs, Embedder, Tensor] | None = None

    def __call__(self, query: Query) -> Tensor:
        if self._loaded is None or self._loaded[0] is not query.images:
            embedder = Embedder(self._given, query.device, query.cache, query.progress)
            stamps = [query.images.stamp(row) for row in range(len(query.images))]
            embedded = embedder.images(query.images.__getitem__, stamps, query.images.workers)
            self._loaded = query.images, embedder, embedded
        _, embedder, images = self._loaded
        texts = [*query.texts, query.neutral]
        each = embedder.texts([text for own in texts for text in own])
        means = torch.stack([part.mean(0) for part in each.split(list(map(len, texts)))])
        scores = images @ functional.normalize(means, dim=1).T
        return soft_labels(scores[:, :-1], scores[:, -1], query.concepts)


def soft_labels(scores: Tensor, neutral: Tensor, concepts: Concepts) -> Tensor:
    """N×k probabilities from each slot's score, and the N scores of the bare template.

    An image that matches one text tends to match most. So each slot's score is first compared with
    the other slots of its concept or group, or else with the template. Some texts also match all
    images better than others do. So each slot is then standardised over the images.
    """
    layout = SlotLayout(concepts)
    families = [("concept", c.name) if c.values else ("group", c.group) for c in concepts]
    ids = torch.tensor([families.index(family) for family in families])[layout.owner]
    siblings = (ids[:, None] == ids).float().fill_diagonal_(0)
    count = siblings.sum(0)
    lead = scores - torch.where(count > 0, scores @ siblings / count.clamp(min=1), neutral[:, None])
    spread, mean = torch.std_mean(lead, dim=0, correction=0)
    standard = (lead - mean) / spread.clamp(min=1e-6)
    return layout.probabilities(_SHARPNESS * (standard - _THRESHOLD * ~layout.exclusive))


class CheckedAnnotator:
    """Builds the annotator that the user named, and validates its output."""

    def __init__(self, given: Any) -> None:
        is_name = isinstance(given, str) and given in registry.available("annotators")
        is_model = isinstance(given, str) and ("/" in given or os.path.isdir(given))  # noqa: PTH112
        if not is_name and (is_model or isinstance(given, os.PathLike | ImageText)):
            given = ("siglip", {"model": given})
        choice = choose("annotators", given)
        self._title, self._run = f"The annotator {quote(choice.name)}", make("annotators", choice)

    def __call__(self, query: Query) -> Tensor:
        with blaming(self._title):
            values = torch.as_tensor(self._run(query)).detach().float().cpu()
        shape = (len(query.images), len(query.concepts.slots))
        if values.shape != shape:
            raise PluginError(
                f"{self._title} gave {shape_text(values.shape)} values; it must give one for each "
                f"image and slot: {shape_text(shape)}."
            )
        if ((values < 0) | (values > 1)).any():
            raise PluginError(f"{self._title} must give probabilities, from 0 to 1, or NaN.")
        layout = SlotLayout(query.concepts)
        totals = layout.total(values)[:, layout.owner]
        if ((totals - 1).abs() > 0.01)[:, layout.exclusive].any():
            raise PluginError(
                f"{self._title} must give probabilities that sum to 1 over a concept's values."
            )
        return values.masked_fill(totals.isnan(), torch.nan)
