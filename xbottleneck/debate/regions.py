"""Cutting an image into a few things, such as a head or the water, with one shared codebook.

Each patch takes its nearest code. An image's codes are then merged into a few regions, and each
region keeps the number of its main code.
"""

from typing import NamedTuple

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.data.filters import pooled
from xbottleneck.debate.judge import wrong_size
from xbottleneck.features.patches import PatchEncoder, Patches
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.evidence import evidence

# The model's own features are read on the same grid as DINOv2's.
GRID = (13, 13)
NO_REGION = -1
# With this factor, evidence that lies in one spot counts about as much as all of the attention.
_GUIDE = 2.0


class Regions(NamedTuple):
    """The R regions of each of B images. An image with fewer has empty ones at the end.

    Attributes:
        codes: B×R: each region's main code, or `NO_REGION`.
        members: B×R×places: true for a region's own patches.
        peaks: B×R: the patch that is most like the code.
        cosines: B×R: how alike they are.
    """

    codes: Tensor
    members: Tensor
    peaks: Tensor
    cosines: Tensor


class RegionFinder(nn.Module):
    """Reads patch features and quantizes them.

    Args:
        encoder: DINOv2. With None, a patch has the classifier's own features and its colours.
        widths: The numbers of channels in the classifier's feature map and in its input.
    """

    mean: Tensor
    scale: Tensor
    centres: Tensor

    def __init__(self, encoder: PatchEncoder | None, widths: tuple[int, int], size: int) -> None:
        super().__init__()
        self.encoder, self.grid = encoder, encoder.grid if encoder else GRID
        self._parts = [encoder.width] if encoder else [widths[0], 2 * widths[1]]
        self.width = sum(self._parts)
        self.register_buffer("mean", torch.zeros(self.width))
        self.register_buffer("scale", torch.ones(self.width))
        self.register_buffer("centres", torch.zeros(size, self.width))

    def read(
        self, classifier: FrozenClassifier, x: Tensor, pixels: Tensor, is_guided: bool
    ) -> tuple[Tensor, Patches]:
        """A batch's logits and its features, from one pass of each model.

        A patch's attention is 1 on average, and says how much it counts when regions are formed.

        Args:
            is_guided: Add to it wherever the classifier's own evidence gathers. DINOv2 attends to
                the subject, and would leave a sticker as part of the background.
        """
        if is_guided:
            found = evidence(classifier, x, runner_up=True)
            logits, maps = classifier.as_logits(found.scores), found.features
        else:
            logits, maps = classifier.logits_and_map(x)
        with torch.autocast(x.device.type, enabled=False):
            patches = self.encoder(pixels) if self.encoder else self._own(classifier, maps, pixels)
        attention = patches.attention / patches.attention.mean(1, keepdim=True)
        if is_guided:
            terms = functional.interpolate(
                found.evidence[:, None], self.grid, mode="bilinear"
            ).flatten(1)
            sizes = (terms - terms.quantile(0.5, 1, keepdim=True)).abs()
            attention += (sizes / sizes.mean(1, keepdim=True).clamp(min=1e-20) - 1).relu() * _GUIDE
        return logits, patches._replace(attention=attention)

    def _own(self, classifier: FrozenClassifier, maps: Tensor, pixels: Tensor) -> Patches:
        if maps.shape[1] != self._parts[0]:
            raise wrong_size(classifier)
        # The last map is too coarse to follow an edge, which the colours and their spread do.
        first, second = (pooled(pixels**n, self.grid) for n in (1, 2))
        coarse = functional.interpolate(maps.float(), self.grid, mode="bilinear")
        tokens = torch.cat([coarse, first, (second - first**2).relu().sqrt()], 1).flatten(2).mT
        return Patches(tokens, tokens.mean(1), torch.ones_like(tokens[..., 0]))

    def directions(self, tokens: Tensor) -> Tensor:
        return functional.normalize((tokens - self.mean) / self.scale, dim=-1)

    def fit(self, patches: Patches, seed: int) -> None:
        """Patches count by their attention, so that the subject's parts get codes of their own."""
        tokens = patches.tokens.flatten(0, 1)
        self.mean.copy_(tokens.mean(0))
        for scale, part in zip(
            self.scale.split(self._parts), tokens.split(self._parts, 1), strict=True
        ):
            scale.fill_(float(part.var(0).sum().sqrt().clamp(min=1e-12)))
        means = KMeans(
            min(len(self.centres), len(tokens)), n_init=1, max_iter=30, random_state=seed
        )
        points, weights = self.directions(tokens).cpu(), patches.attention.flatten().cpu()
        with quiet_fitting():
            centres = means.fit(points.numpy(), sample_weight=weights.numpy()).cluster_centers_
        self.centres[: len(centres)] = functional.normalize(torch.from_numpy(centres), dim=1)

    def forward(self, patches: Patches, count: int) -> Regions:
        """At most ``count`` regions for each image."""
        own = self.directions(patches.tokens)
        grids = own.mT.unflatten(2, self.grid)
        around = functional.avg_pool2d(grids, 3, 1, 1, count_include_pad=False).flatten(2).mT
        # A patch's neighbours have a say, and a code needs two patches, so no region is a speck.
        scores = (own + around) @ self.centres.T
        is_rare = functional.one_hot(scores.argmax(2), len(self.centres)).sum(1) < 2
        codes = (scores - 4.0 * is_rare[:, None]).argmax(2)
        weighted = functional.one_hot(codes, len(self.centres)).mT * patches.attention[:, None]
        masses = weighted.sum(2)
        groups = _merged(weighted @ around, masses, count)
        main = (groups * masses[:, None]).argmax(2)
        members = groups.gather(2, codes[:, None].expand(-1, count, -1))
        cosines, peaks = (self.centres[main] @ own.mT).masked_fill(~members, -2).max(2)
        return Regions(main.where(members.any(2), NO_REGION), members, peaks, cosines)


def _merged(sums: Tensor, masses: Tensor, count: int) -> Tensor:
    """B×count×K: the codes in each region, by Ward's method on their B×K×C summed features."""
    rows, size = torch.arange(len(sums), device=sums.device), masses.shape[1]
    groups = torch.diag_embed(masses > 0)
    sums, masses, is_other = sums.clone(), masses.clone(), ~torch.eye(size).to(groups)
    for _ in range(int((masses > 0).sum(1).max()) - count):
        means, both = sums / masses[..., None].clamp(min=1e-20), masses[:, None] * masses[..., None]
        costs = torch.cdist(means, means).square() * both / (masses[:, None] + masses[..., None])
        best = costs.where((both > 0) & is_other, torch.inf).flatten(1).argmin(1)
        is_due = (masses > 0).sum(1) > count
        at, kept, gone = rows[is_due], best[is_due] // size, best[is_due] % size
        for part in (sums, masses, groups):
            part[at, kept] += part[at, gone]
            part[at, gone] = 0
    largest = masses.argsort(dim=1, descending=True, stable=True)[:, :count]
    return functional.pad(groups[rows[:, None], largest], (0, 0, 0, count - largest.shape[1]))


def covers(grids: Tensor, size: tuple[int, ...]) -> Tensor:
    """t×H×W masks from t×h×w regions, with a soft edge a third of a patch wide."""
    smooth = functional.interpolate(grids[None].float(), size, mode="bilinear")[0]
    return (3 * smooth - 1).clamp(0, 1)
