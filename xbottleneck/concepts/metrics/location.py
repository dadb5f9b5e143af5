"""Metrics of whether each concept is read at its place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import NotApplicable, check_count, warn
from xbottleneck.base.seeding import sample
from xbottleneck.base.statistics import rate
from xbottleneck.base.text import as_truth
from xbottleneck.concepts.heatmaps import concept_grids
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.places import PlacesLike, place_indices, resolve_places
from xbottleneck.data.dataset import Points
from xbottleneck.models.probing import evaluating

# Fractions of the diagonal of the object's box. With no box, that is two thirds of the image's.
_NEAR, _HIDDEN = 0.15, 0.1


class Located(NamedTuple):
    """One image, with positions in the pixels of the model's input.

    Attributes:
        at: Its position in the trial.
        points: The points that lie within the input, by the index of their place.
    """

    at: int
    x: Tensor
    points: dict[int, Tensor]
    diagonal: float


@dataclass(frozen=True, eq=False)
class _OfPlaces:
    """A metric that needs points.

    Attributes:
        places: The concepts at each place. By default the model's own places.
        images: The largest number of images to measure on.
    """

    places: PlacesLike | None = None
    images: int = 100
    many_labels = True

    def located(self, trial: Trial) -> tuple[Tensor, Iterator[Located]]:
        """Each concept's place, or -1; and the images that have points."""
        model, data, concepts = trial.model, trial.data, trial.model.concepts
        places = model.places if self.places is None else resolve_places(self.places, concepts)
        if not places:
            raise NotApplicable("the model has no places; name them with the option places=")
        points = data.points and data.points.within(trial.rows)
        if points is None or not (points.indices_among(list(places)) >= 0).any():
            raise NotApplicable("no image in this split has points")
        rows = sample(points.rows.unique(), check_count("images", self.images), trial.seed)
        each = (_locate(trial, points.within(row), list(places)) for row in rows[:, None])
        return torch.tensor(place_indices(places, concepts)), each


def _locate(trial: Trial, points: Points, places: list[str]) -> Located:
    data, backbone, row = trial.data, trial.model.backbone, int(points.rows[0])
    x = data.inputs.batch([row], backbone.preprocessing).to(backbone.device)
    if data.boxes is None:
        box = torch.tensor([0, 0, *data.inputs.size(row)]) * 2 / 3
    else:
        box = data.boxes[row]
    corners = Points([], points.rows[:1].repeat(2), points.rows[:0], box.view(2, 2))
    size = torch.tensor([x.shape[3], x.shape[2]])
    shares, ends = (one.on_inputs(data.inputs, backbone.preprocessing) for one in (points, corners))
    indices = points.indices_among(places).where(((shares >= 0) & (shares <= 1)).all(1), -1)
    found = {at: shares[indices == at] * size for at in indices[indices >= 0].unique().tolist()}
    diagonal = float((ends.diff(dim=0) * size).norm())
    return Located(int((trial.rows == row).nonzero()[0]), x, found, diagonal)


class Localisation(_OfPlaces):
    description = "a concept's map peaks on its place; random is the image's centre"
    default = ("places",)

    def __call__(self, trial: Trial) -> float:
        own, centre = trial.once(self._rates)
        if own <= centre:
            trial.notes.append(
                f"The concepts' maps peak on their places {own:.0%} of the time, no better than "
                f"the centre of the image ({centre:.0%}). Do not trust them. Click more points."
            )
            warn(trial.notes[-1])
        return own

    def control(self, trial: Trial) -> float:
        return trial.once(self._rates)[1]

    def peaks(self, trial: Trial) -> Iterator[tuple[Located, Tensor, Tensor, Tensor]]:
        """For each image: its concepts' places, whether each counts, and their peaks as n×2."""
        places, images = self.located(trial)
        is_binary = torch.tensor([concept.is_yes_no for concept in trial.model.concepts])
        yes = [int(as_truth(concept.choices[0]) != 1) for concept in trial.model.concepts]
        for image in images:
            with torch.no_grad(), evaluating(trial.model):
                grids = concept_grids(trial.model, image.x)[1]
            if grids is None:
                raise NotApplicable("the model has no spatial map")
            maps = functional.interpolate(grids[None], image.x.shape[2:], mode="bilinear")[0]
            best, width = maps.flatten(1).argmax(1), maps.shape[2]
            # An absent concept has no place of its own to be found in.
            truth = trial.value_indices[image.at]
            counts = ~(is_binary & (truth >= 0) & (truth != torch.tensor(yes)))
            counts &= torch.isin(places, torch.tensor(list(image.points)))
            yield image, places, counts, torch.stack([best % width, best // width], 1) + 0.5

    def _rates(self, trial: Trial) -> tuple[float, float]:
        hits, counted, rows = [], [], []
        for image, places, counts, peaks in self.peaks(trial):
            middle = torch.tensor(image.x.shape[:1:-1]) / 2
            guesses, own = torch.stack([peaks, middle.expand_as(peaks)]), torch.zeros(2, len(peaks))
            for place, points in image.points.items():
                gaps = (guesses[:, places == place, None] - points).norm(dim=-1).amin(-1)
                own[:, places == place] = (gaps <= _NEAR * image.diagonal).float()
            hits.append(own)
            counted.append(counts)
            rows.append(image.at)
        if not torch.stack(counted).any():
            raise NotApplicable("no concept is present where its place has a point")
        units = trial.units[rows]
        ours, centre = (rate(own, torch.stack(counted), units) for own in torch.stack(hits, 1))
        return ours, centre


@dataclass(frozen=True, eq=False)
class Locality(_OfPlaces):
    images: int = 20
    description = "change in a concept when its place is hidden, over that for another place"

    def __call__(self, trial: Trial) -> float:
        return trial.once(self._ratios)[0]

    def control(self, trial: Trial) -> float:
        """The ratio with each image's places shuffled."""
        return trial.once(self._ratios)[1]

    def _ratios(self, trial: Trial) -> tuple[float, float]:
        model, (places, images), found = trial.model, self.located(trial), []
        generator = torch.Generator().manual_seed(trial.seed)
        for image in (image for image in images if len(image.points) > 1):
            hidden = [
                _hidden(image.x, own, _HIDDEN * image.diagonal) for own in image.points.values()
            ]
            with torch.no_grad(), evaluating(model):
                grid = model.head.layout.grid(model.predict(torch.cat([image.x, *hidden])).concepts)
            changes = (grid[1:] - grid[0]).abs().sum(-1).cpu()
            indices = torch.tensor(list(image.points))
            kept = torch.isin(places, indices)
            is_own = [
                order[:, None] == places[kept]
                for order in (indices, sample(indices, None, generator))
            ]
            found.append(torch.stack([changes[:, kept], *is_own]).flatten(1))
        if not found:
            raise NotApplicable("no image has points for two places")
        changes, *masks = torch.cat(found, 1)
        own, chance = (
            changes[one > 0].mean() / changes[one == 0].mean().clamp(min=1e-9) for one in masks
        )
        return float(own), float(chance)


def _hidden(x: Tensor, points: Tensor, radius: float) -> Tensor:
    """The input with a disc of its mean colour over each point."""
    pixels = torch.cartesian_prod(torch.arange(x.shape[2]), torch.arange(x.shape[3])).flip(1) + 0.5
    cover = (torch.cdist(pixels, points).amin(1) <= radius).view(x.shape[2:])
    return x.where(~cover.to(x.device), x.mean((2, 3), keepdim=True))
