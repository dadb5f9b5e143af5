"""Clustering feature-map cells into the few patterns that carry each class's evidence."""

from collections.abc import Sequence
from typing import Self

import torch
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.nn import functional

# Two patterns merge if the cosine between their centres is above this.
_DUPLICATE = 0.8
# Fairly similar patterns also merge if they seldom share an image, like a ruler in two positions.
_VARIANT, _SELDOM = 0.45, 0.3
# A cell shows a pattern if its cosine is at least this share of the pattern's median cosine.
_FLOOR = 0.6
_LEAST_SHARE = 0.03
_MOST_FITTED = 2048


class Dictionary(nn.Module):
    """P patterns, as directions in a model's C-dimensional feature space.

    Attributes:
        mean: C: the features of an average cell, from which directions are measured.
        centres: P×C unit vectors.
        class_indices: P: the class of each pattern.
        min_cosine: P: the least cosine at which a cell counts as showing the pattern.
    """

    TENSORS = ("mean", "centres", "class_indices", "min_cosine")
    mean: Tensor
    centres: Tensor
    class_indices: Tensor
    min_cosine: Tensor

    def __init__(
        self, mean: Tensor, centres: Tensor, class_indices: Tensor, min_cosine: Tensor
    ) -> None:
        super().__init__()
        for name, part in zip(
            self.TENSORS, (mean, centres, class_indices, min_cosine), strict=True
        ):
            self.register_buffer(name, part)

    @classmethod
    def blank(cls, count: int, width: int) -> Self:
        """An empty dictionary of a known size, for `load_state_dict` to fill."""
        class_indices = torch.zeros(count, dtype=torch.long)
        return cls(torch.zeros(width), torch.zeros(count, width), class_indices, torch.zeros(count))

    @classmethod
    def joined(cls, mean: Tensor, parts: Sequence["Dictionary"]) -> Self:
        every = [cls.blank(0, len(mean)), *parts]
        names = cls.TENSORS[1:]
        return cls(mean, *(torch.cat([getattr(one, name) for one in every]) for name in names))

    def __len__(self) -> int:
        return len(self.centres)

    def nearest(self, unit_features: Tensor, class_index: int) -> tuple[Tensor, Tensor]:
        """For …×C `directions`: the id of the class's nearest pattern, and whether it is near.

        The class must have a pattern.
        """
        (ids,) = (self.class_indices.cpu() == class_index).nonzero(as_tuple=True)
        cosine, at = (unit_features @ self.centres.cpu()[ids].float().T).max(-1)
        return ids[at], cosine >= self.min_cosine.cpu()[ids[at]]


def directions(features: Tensor, mean: Tensor) -> Tensor:
    """B×cells×C unit vectors from the mean to each cell of a B×C×h×w map."""
    return functional.normalize(features.flatten(2).mT - mean, dim=-1)


def cluster_cells(
    unit_features: Tensor, evidence: Tensor, most: int, seed: int
) -> tuple[Tensor, Tensor]:
    """The centres and least cosines of one class's patterns, the largest share first.

    Args:
        unit_features: N×cells×C `directions`, from N images of the class.
        evidence: N×cells, as `strong` gives it.
    """
    points, weights, images = _strongest(unit_features, evidence, seed)
    if not len(points):
        return points, weights
    count = min(most, len(points))
    means = KMeans(count, n_init=1, max_iter=30, tol=0, random_state=seed)
    groups = torch.from_numpy(means.fit_predict(points.numpy(), sample_weight=weights.numpy()))
    members = functional.one_hot(groups.long(), count).T * weights
    members = members[members.any(1)]
    by_image = torch.zeros(len(members), len(unit_features)).index_add(1, images, members)
    centres = _merged(members @ points, by_image)
    cosine, groups = (points @ centres.T).max(1)
    found = []
    for group, centre in enumerate(centres):
        own = groups == group
        share = float(weights[own].sum() / weights.sum())
        if share >= _LEAST_SHARE and len(images[own].unique()) > 1:
            found.append((share, centre, _FLOOR * float(cosine[own].median())))
    found.sort(key=lambda one: -one[0])
    kept = torch.stack([centre for _, centre, _ in found]) if found else centres[:0]
    return kept, torch.tensor([floor for _, _, floor in found])


def strong(evidence: Tensor) -> Tensor:
    """N×cells: the positive evidence of the top 40% of each image's cells, and elsewhere 0.

    A deep layer spreads a little of the subject's evidence over all of the background.
    """
    return evidence.clamp(min=0) * (evidence >= evidence.quantile(0.6, dim=1, keepdim=True))


def _strongest(unit_features: Tensor, evidence: Tensor, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The features, evidence and image index of a sample of the cells that have evidence."""
    images, cells = evidence.nonzero(as_tuple=True)
    order = torch.randperm(len(images), generator=torch.Generator().manual_seed(seed))
    images, cells = images[order[:_MOST_FITTED]], cells[order[:_MOST_FITTED]]
    return unit_features[images, cells], evidence[images, cells], images


def _merged(sums: Tensor, by_image: Tensor) -> Tensor:
    """Merge near-duplicates, given each cluster's summed features and evidence per image."""
    while True:
        centres, spreads = (functional.normalize(one, dim=1) for one in (sums, by_image))
        least = torch.where(spreads @ spreads.T < _SELDOM, _VARIANT, _DUPLICATE)
        excess = (centres @ centres.T - least).triu(1)
        if excess.max() <= 0:
            return centres
        first, second = divmod(int(excess.argmax()), len(sums))
        sums[first] += sums[second]
        by_image[first] += by_image[second]
        kept = torch.arange(len(sums)) != second
        sums, by_image = sums[kept], by_image[kept]


def overlap(unit_features: Tensor, evidence: Tensor, centres: Tensor, others: Tensor) -> Tensor:
    """How well each pattern is reproduced among ``others``, from 0 to 1.

    This is the Jaccard index between its cells and those of its best match, weighted by evidence.
    """
    if not len(others):
        return torch.zeros(len(centres))
    ours, theirs = (
        functional.one_hot((unit_features @ one.T).argmax(-1).flatten(), len(one)).float()
        for one in (centres, others)
    )
    both = ours.T * evidence.flatten() @ theirs
    either = both.sum(1, keepdim=True) + both.sum(0) - both
    return (both / either.clamp(min=1e-12)).amax(1)
