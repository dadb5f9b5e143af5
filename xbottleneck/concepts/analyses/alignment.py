"""The concept alignment score of "Concept Embedding Models" (Espinosa Zarlenga et al., 2022)."""

import copy
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy.special import entr
from sklearn.metrics import pairwise_distances
from threadpoolctl import threadpool_limits

from xbottleneck.base.errors import (
    DataError,
    NotApplicable,
    UsageError,
    check_choice,
    check_count,
    check_seed,
    first_line,
    warn,
)
from xbottleneck.base.text import quote_all
from xbottleneck.concepts.analyses import medoids
from xbottleneck.concepts.analyses.common import Analysis, as_array, draw_bars, require_finite
from xbottleneck.concepts.metrics.scores import require_concepts
from xbottleneck.concepts.metrics.trial import Trial

MODES = ("default", "reference", "paper")
MOST_SAMPLES = 6000
_COUNTS, _SHUFFLES, _MOST_JOBS = 50, 3, 8


@dataclass(frozen=True, repr=False)
class Alignment(Analysis):
    """A concept alignment score. ``float()`` gives `score`.

    Attributes:
        score: The mean over concepts.
        floor: The score with the labels shuffled, which is its chance level.
        per_concept: Each concept's score, by name.
        skipped: The concepts that never vary, and so have no score.
        size: How many inputs were used.
    """

    score: float
    floor: float
    per_concept: dict[str, float]
    skipped: list[str]
    mode: str
    size: int
    notes: list[str]

    def __float__(self) -> float:
        return self.score

    def __repr__(self) -> str:
        headline = (
            f"Concept alignment ({self.mode} mode, {self.size:,} inputs): {self.score:.4f}; "
            f"with shuffled labels, {self.floor:.4f}"
        )
        return "\n".join([headline, *self.notes])

    def _draw(self, figure: Figure) -> None:
        floor = {"mean with shuffled labels": dict.fromkeys(self.per_concept, self.floor)}
        draw_bars(figure, f"Concept alignment: {self.score:.1%}", self.per_concept, floor)


def concept_alignment(
    representations: Any,
    concepts: Any,
    *,
    mode: str = "default",
    shared: bool = False,
    names: Sequence[str] | None = None,
    clusterer: Any = None,
    max_samples: int = MOST_SAMPLES,
    n_jobs: int | None = None,
    seed: int = 0,
) -> Alignment:
    """How well clusters of each concept's representation keep its true values apart, from 0 to 1.

    The result converts with ``float()``. Read it against its ``floor``, which is about 0.5.

    Args:
        representations: N×k×m, or N×k.
        concepts: N×k true values, each 0, 1 or NaN for unknown.
        mode: ``"reference"`` is the authors' code: 50 cluster counts from 2 to N. ``"paper"`` is
            their text: counts of 2, 52, 102 and so on. Both start from the most central points,
            which fails where points coincide. ``"default"`` has the reference's counts, merges
            equal points, and starts as k-means++ does.
        shared: The representations are N×D, and stand for every concept alike: the latent of a
            model that has no concepts.
        names: The names of the k concepts.
        clusterer: A scikit-learn clusterer with ``n_clusters``, or its class, to use instead of
            our k-medoids.
        max_samples: With more rows than this, a random subset is used, with a warning. Each job
            holds a square distance matrix of this size.
        n_jobs: Concepts to work on at once. By default one for each core, up to 8.
        seed: Seeds the subset, the default mode's start and the floor's shuffles.
    """
    points, truth = as_array(representations, "representations"), as_array(concepts, "concepts")
    if shared and points.ndim == truth.ndim == 2:
        points = np.broadcast_to(points[:, None], (len(points), truth.shape[1], points.shape[1]))
    points = points[..., None] if points.ndim == 2 else points
    if points.ndim != 3 or truth.shape != points.shape[:2] or not points.size:
        raise DataError(
            "Alignment needs N×k×m representations and N×k concepts; "
            f"got {points.shape} and {truth.shape}. For one N×D latent, pass shared=True."
        )
    require_finite(points, "representations")
    names = [str(index) for index in range(truth.shape[1])] if names is None else list(names)
    if len(set(names)) != truth.shape[1]:
        raise UsageError(f"names must be {truth.shape[1]} different names; got {quote_all(names)}.")
    return _align(lambda j: points[:, j], truth, names, mode, clusterer, max_samples, n_jobs, seed)


def model_alignment(trial: Trial, mode: str = "default", most: int = MOST_SAMPLES) -> Alignment:
    """The alignment of a model's own representations, for each slot."""
    require_concepts(trial)
    names, truth = trial.model.concepts.slots, trial.concept_values.numpy()

    def points(slot: int) -> np.ndarray:
        return trial.representation(slice(slot, slot + 1)).numpy()

    points(0)  # the features are computed once, before any thread asks for them
    return _align(points, truth, names, mode, None, most, None, trial.seed)


def cas(trial: Trial) -> dict[str, float]:
    """The alignment of each slot, in the default mode."""
    result = trial.once(model_alignment)
    trial.notes.extend(result.notes)
    return result.per_concept


def cas_floor(trial: Trial) -> float:
    return trial.once(model_alignment).floor


def _align(
    points: Callable[[int], np.ndarray],
    truth: np.ndarray,
    names: Sequence[str],
    mode: str,
    clusterer: Any,
    max_samples: int,
    n_jobs: int | None,
    seed: int,
) -> Alignment:
    check_choice("mode", mode, MODES)
    if ((truth < 0) | (truth > 1)).any():
        raise DataError("concepts must be from 0 to 1, or NaN where unknown.")
    rows, notes = np.arange(len(truth)), []
    if len(rows) > check_count("max_samples", max_samples, 3):
        rows = np.sort(np.random.default_rng(check_seed(seed)).permutation(rows)[:max_samples])
        notes.append(f"Alignment was measured on a random {len(rows):,} of {len(truth):,} inputs.")
        warn(notes[-1])
    present, absent = truth[rows] > 0.5, truth[rows] < 0.5
    varies = present.any(0) & absent.any(0)
    if not varies.any():
        raise NotApplicable("no concept takes two values here")
    if skipped := [names[slot] for slot in np.flatnonzero(~varies).tolist()]:
        notes.append(f"Alignment leaves out {quote_all(skipped)}, which never vary here.")

    def measure(slot: int) -> np.ndarray:
        known = present[:, slot] | absent[:, slot]
        own = np.ascontiguousarray(points(slot)[rows[known]])
        return _score(own, present[known, slot], mode, clusterer, check_seed(seed))

    slots = np.flatnonzero(varies).tolist()
    jobs = min(os.cpu_count() or 1, _MOST_JOBS) if n_jobs is None else check_count("n_jobs", n_jobs)
    jobs = min(jobs, len(slots))
    with threadpool_limits(1) if jobs > 1 else nullcontext(), ThreadPoolExecutor(jobs) as pool:
        scores = np.stack(list(pool.map(measure, slots)))
    each = {names[slot]: float(score) for slot, score in zip(slots, scores[:, 0], strict=True)}
    floor = float(scores[:, 1:].mean())
    return Alignment(float(scores[:, 0].mean()), floor, each, skipped, mode, len(rows), notes)


def _score(
    points: np.ndarray, truth: np.ndarray, mode: str, clusterer: Any, seed: int
) -> np.ndarray:
    """One concept's score, and then its scores under shuffled labels."""
    size, generator = len(points), np.random.default_rng(seed)
    spaced = np.linspace(2, size, _COUNTS).astype(int)
    counts = np.arange(2, size + 1, 50) if mode == "paper" else spaced
    labellings = [truth, *(generator.permutation(truth) for _ in range(_SHUFFLES))]
    curve = np.array(
        [
            [homogeneity(labels, clusters) for labels in labellings]
            for clusters in _cluster(points, counts, mode, clusterer, seed)
        ]
    )
    return (curve if mode == "paper" else (curve[1:] + curve[:-1]) / 2).mean(0)


def _cluster(
    points: np.ndarray, counts: np.ndarray, mode: str, clusterer: Any, seed: int
) -> Iterator[np.ndarray]:
    inverse, weights = np.arange(len(points)), None
    if mode == "default":
        points, inverse, copies = np.unique(points, axis=0, return_inverse=True, return_counts=True)
        counts, weights = counts.clip(max=len(points)), copies.astype(points.dtype)
    if clusterer is not None:
        found: Any = (_fit_predict(clusterer, points, int(count)) for count in counts)
    else:
        distances = pairwise_distances(points)
        order = (
            medoids.central_first(distances)
            if weights is None
            else medoids.spread_out(distances, weights, seed)
        )
        found = medoids.clusterings(distances, order, counts.tolist(), weights)
    return (labels[inverse.ravel()] for labels in found)


def _fit_predict(clusterer: Any, points: np.ndarray, count: int) -> np.ndarray:
    try:
        if isinstance(clusterer, type) or not hasattr(clusterer, "fit_predict"):
            fresh = clusterer(n_clusters=count)
        else:
            fresh = copy.deepcopy(clusterer).set_params(n_clusters=count)
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(
            f"clusterer must be a scikit-learn clusterer with n_clusters ({first_line(error)})."
        ) from error
    return np.unique(fresh.fit_predict(points), return_inverse=True)[1]


def homogeneity(truth: np.ndarray, clusters: np.ndarray) -> float:
    """scikit-learn's ``homogeneity_score`` for yes/no labels, at a fraction of its cost."""
    sizes, present = np.bincount(clusters), np.bincount(clusters, truth)
    shares, share = present / sizes.clip(min=1), truth.mean()
    within = sizes @ (entr(shares) + entr(1 - shares)) / len(truth)
    return float(1 - within / (entr(share) + entr(1 - share)))
