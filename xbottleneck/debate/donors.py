"""Weighing a region on the classifier itself, by replacing it with other images' pixels.

A flat or smooth fill is itself evidence: to a model of birds, it looks like water. So the pixels
come from the same place in training images, which are called donors.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional
from torchvision.transforms.functional import pil_to_tensor

from xbottleneck.base.devices import batch_size
from xbottleneck.data.pictures import as_image, decode_picture, encode_picture
from xbottleneck.debate.regions import covers
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.swaps.pixels import mixed

# A debate keeps this many donors for each that an image uses.
KEPT_FOR_EACH = 4


class Donors(nn.Module):
    """A few training images, whose files the judge keeps, and the scale of the model's colours.

    Attributes:
        logits: N×classes: the classifier's logits for each donor.
        colours: N×2×C: each donor's mean colour and its spread, from 0 to 1.
        matrix, offset: They map the model's input to pixels from 0 to 1.
    """

    logits: Tensor
    colours: Tensor
    matrix: Tensor
    offset: Tensor

    def __init__(self, size: int, n_classes: int, channels: int) -> None:
        super().__init__()
        self.register_buffer("logits", torch.zeros(size, n_classes))
        self.register_buffer("colours", torch.zeros(size, 2, channels))
        self.register_buffer("matrix", torch.eye(channels))
        self.register_buffer("offset", torch.zeros(channels, 1, 1))

    def pixels(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return mixed(self.matrix, x.float().contiguous()) + self.offset

    def keep(self, x: Tensor, logits: Tensor) -> list[bytes]:
        """Take these inputs as the donors, and return their files."""
        pixels = self.pixels(x)
        self.logits.copy_(logits)
        self.colours.copy_(torch.stack([pixels.mean((2, 3)), pixels.std((2, 3))], 1))
        # Channels that are not red, green and blue are stacked in one grey picture.
        sheets = pixels if x.shape[1] == 3 else pixels.flatten(1, 2)[:, None]
        return [encode_picture(as_image(sheet)) for sheet in sheets.cpu()]

    def _input(self, at: int, files: Sequence[bytes], shape: Sequence[int]) -> Tensor:
        """One donor as the model's input. With no files, it is noise with that donor's colours."""
        if files:
            pixels = pil_to_tensor(decode_picture(files[at])).to(self.offset) / 255
            pixels = pixels if shape[0] == 3 else pixels[0].unflatten(0, (shape[0], -1))
        else:
            mean, spread = self.colours[at, :, :, None, None]
            pixels = (mean + spread * _pink_noise(shape[1:], at).to(mean)).clamp(0, 1)
        pixels = functional.interpolate(
            pixels[None], tuple(shape[1:]), mode="bilinear", antialias=True
        )
        with torch.autocast(pixels.device.type, enabled=False):
            return mixed(self.matrix.inverse(), pixels - self.offset)[0]

    def _chosen(self, sides: Tensor, others: bool) -> Tensor:
        """B×D donors, evenly spread from the one most like the rival to the one least like it."""
        order = self.logits.T[sides].diff(dim=1)[:, 0].argsort(dim=1, stable=True)
        runs = order.unflatten(1, (-1, KEPT_FOR_EACH))
        turns = torch.arange(runs.shape[1], device=sides.device)
        return runs[:, turns, (1 + (turns + others) % 2)]

    @torch.no_grad()
    def effects(
        self,
        classifier: FrozenClassifier,
        files: Sequence[bytes],
        x: Tensor,
        sides: Tensor,
        margins: Tensor,
        grids: Tensor,
        others: bool = False,
    ) -> Tensor:
        """B×R: how far the margin falls when each of B×R×h×w regions is replaced.

        Args:
            sides: B×2: the predicted class and the rival.
            others: Use donors that play no part in the weights, to check them.
        """
        chosen = self._chosen(sides, others)
        used, chosen = chosen.unique(return_inverse=True)
        donors = torch.stack([self._input(at, files, x.shape[1:]) for at in used.tolist()]).to(x)
        falls = margins.new_zeros(*grids.shape[:2], chosen.shape[1])
        swaps = grids.flatten(2).any(2)[..., None].expand_as(falls).nonzero()
        for part in swaps.split(batch_size(x.shape[1:], x.device)) if len(swaps) else ():
            rows, regions, turns = part.T
            cover = covers(grids[rows, regions], x.shape[2:])[:, None].to(x)
            swapped = x[rows].lerp(donors[chosen[rows, turns]], cover)
            logits = classifier.as_logits(classifier.quickly(swapped, exact=True)).float()
            falls[rows, regions, turns] = margins[rows] + logits.gather(1, sides[rows]).diff()[:, 0]
        return falls.mean(2)


def _pink_noise(size: Sequence[int], seed: int) -> Tensor:
    """H×W noise whose detail falls with its frequency, as a photograph's does."""
    white = torch.randn(*size, generator=torch.Generator().manual_seed(seed))
    frequency = torch.fft.fftfreq(size[0])[:, None].hypot(torch.fft.fftfreq(size[1]))
    noise = torch.fft.ifft2(torch.fft.fft2(white) / frequency.where(frequency > 0, torch.inf)).real
    return noise / noise.std()
