"""The cue ``spot``: the few pixels of an image that a class relies on most.

It needs no mask, so it can find a mark on the subject, such as a dot of ink or a chest drain. A
small fair part, such as a bird's yellow head, passes the same test. So a spot that flips images is
a question for a person, and never an accusation.
"""

import torch
from PIL import Image
from scipy import ndimage
from torch import Tensor

from xbottleneck.base.devices import batch_size
from xbottleneck.base.errors import NotApplicable
from xbottleneck.data.filters import pooled, smoothed
from xbottleneck.data.pictures import as_image
from xbottleneck.models.balanced import Balanced
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import has_class
from xbottleneck.patterns.examples import CROP, shown
from xbottleneck.swaps.cue import WHOLE_SPOT
from xbottleneck.swaps.experiment import MOST_IF_ALLOWED, PROBES, Pairing, Pairs, Test
from xbottleneck.swaps.pixels import Pixels

# A spot's share of the image, and the most cells along a side of its mask.
AREA, _MOST_SIDE = 0.04, 64
# As shares of the image's side: the blur that a detail stands out from, and its map's smoothing.
_SURROUNDINGS, _SMOOTHING = 1 / 16, 1 / 42
# A confident model has flat gradients. They are therefore taken at blends of the image with images
# of other classes, in which it has these shares. Those images come from a small pool.
_BLENDS, _POOL = (0.5, 0.7), 16
# Each donor takes backward passes, so a test has few. The strongest ones are shown as crops.
_DONORS, _CROPS = 32, 6


class SpotFinder:
    """Finds and tests spots, and remembers those of the data's rows.

    Args:
        rows: The rows that may be used, shuffled.
        classes: The class of every row of the data, as for `Pairing`.
    """

    def __init__(
        self, classifier: FrozenClassifier, pixels: Pixels, rows: Tensor, classes: Tensor
    ) -> None:
        self._classifier, self._pixels, self._rows, self._classes = (
            classifier,
            pixels,
            rows,
            classes,
        )
        self._known: dict[int, dict[int, Tensor]] = {}

    def in_images(self, images: Tensor, class_index: int, turns: Tensor | None = None) -> Tensor:
        """B×h×w masks. It raises `NotApplicable` if the model has no gradient.

        Args:
            turns: B numbers, which choose the images of other classes that are blended in.
        """
        turns = torch.arange(len(images)) if turns is None else turns
        size = batch_size(images.shape[1:], self._classifier.backbone.device, backward=True)
        parts = zip(images.split(size), turns.split(size), strict=True)
        heat = torch.cat([self._heat(*part, class_index) for part in parts])
        heat = pooled(heat, (min(heat.shape[1], _MOST_SIDE), min(heat.shape[2], _MOST_SIDE)))
        return heat > heat.flatten(1).quantile(1 - AREA, 1)[:, None, None]

    def in_rows(self, rows: Tensor, class_index: int) -> Tensor:
        known = self._known.setdefault(class_index, {})
        return self._pixels.cached(known, rows, lambda at, x: self.in_images(x, class_index, at))

    def _others(self, class_index: int) -> Tensor:
        return self._rows[~has_class(self._classes[self._rows], class_index)]

    def _heat(self, images: Tensor, turns: Tensor, class_index: int) -> Tensor:
        """How much each pixel's detail adds to the class's margin."""
        pixels, pool = self._pixels, self._others(class_index)[:_POOL]
        blends = (
            pixels.images(pool[(turns + at) % len(pool)]).lerp(images, share)
            for at, share in enumerate(_BLENDS)
        )
        gradient = sum(self._gradient(pixels.as_inputs(one), class_index) for one in blends)
        x = pixels.as_inputs(images).float()
        terms = (gradient * (x - smoothed(x, _SURROUNDINGS))).sum(1)
        # Squares favour a thin strong mark over a wide faint texture.
        return smoothed(terms.clamp(min=0).square(), _SMOOTHING).cpu()

    def _gradient(self, x: Tensor, class_index: int) -> Tensor:
        """Plain gradients are too noisy on a transformer, so these are `Balanced`."""
        with torch.inference_mode(False), torch.enable_grad():
            x = x.clone().requires_grad_()
            with Balanced():
                scores = self._classifier(x)
            if not scores.requires_grad:
                raise NotApplicable("the model has no gradient")
            margins = scores[:, class_index]
            if not self._classifier.task.many_labels:
                margins = margins - scores.mean(1)
            return torch.autograd.grad(margins.sum(), x, materialize_grads=True)[0].float()

    def test_on(self, pairs: Pairs, class_index: int) -> Test:
        """A spot only asks, so its test does not share the error rate of those that accuse."""
        masks = self.in_rows(pairs.donors, class_index)
        return Test(WHOLE_SPOT, class_index, pairs, masks, can_accuse=False)

    def pairs(self, pairing: Pairing, class_index: int) -> Pairs:
        donors = pairing.members(class_index)[:_DONORS]
        return pairing.towards(class_index, donors).only(slice(MOST_IF_ALLOWED))

    def _ranked(self, rows: Tensor, class_index: int) -> tuple[Tensor, Tensor]:
        """Some rows and the pushes of their spots, the strongest first."""
        hosts = self._others(class_index)[:PROBES]
        targets = torch.full_like(hosts, class_index)
        origins = self._classes[hosts] if self._classes.ndim == 1 else targets
        probes = Pairs(hosts, hosts, hosts, targets, origins)
        test = self.test_on(probes.only(torch.zeros_like(rows))._replace(donors=rows), class_index)
        pushes = test.pushes(self._pixels, self._classifier.task, probes)
        pushes, order = pushes.sort(descending=True, stable=True)
        return rows[order], pushes

    def carriers(self, candidates: Tensor, class_index: int) -> list[int]:
        """The candidates whose spot pushes at least a quarter as hard as a strong one does."""
        rows, pushes = self._ranked(candidates, class_index)
        return rows[pushes > pushes.quantile(0.9).clamp(min=0) / 4].tolist()

    def crops(self, donors: Tensor, class_index: int) -> list[Image.Image]:
        """A crop around the largest part of each of the spots that push hardest."""
        rows = self._ranked(donors.unique(), class_index)[0][:_CROPS]
        return list(map(_crop, self._pixels.images(rows), self.in_rows(rows, class_index)))


def widened(masks: Tensor) -> Tensor:
    """B×h×w spots with a margin. A repair would learn from any part of a mark that was left."""
    return smoothed(masks.float(), 1 / 64) > 0.25


def _crop(image: Tensor, mask: Tensor) -> Image.Image:
    parts = torch.from_numpy(ndimage.label(mask.numpy())[0])
    places = (parts == parts.flatten().bincount(mask.flatten().float()).argmax()).nonzero()
    size, side = torch.tensor(image.shape[1:]), round(CROP * min(image.shape[1:]))
    centre = (places.float().mean(0) + 0.5) / torch.tensor(mask.shape) * size
    top, left = (centre - side / 2).round().long().clamp(0 * size, size - side).tolist()
    return shown(as_image(image[:, top : top + side, left : left + side]))
