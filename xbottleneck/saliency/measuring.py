"""Measuring explainers on one model, a few images at a time, and reusing finished work."""

import base64
import functools
import hashlib
import inspect
import sys
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base import parallel
from xbottleneck.base.errors import (
    NotApplicable,
    UsageError,
    XBottleneckError,
    XBottleneckWarning,
    first_line,
)
from xbottleneck.base.hookspecs import PROJECT
from xbottleneck.base.registry import Choice, installed
from xbottleneck.base.statistics import Estimate, rate
from xbottleneck.base.text import quote, without_paths
from xbottleneck.data.alignment import match_labels
from xbottleneck.data.dataset import Data
from xbottleneck.data.filters import smoothed
from xbottleneck.data.inputs import digest
from xbottleneck.data.masks import MaskFiles, object_mask
from xbottleneck.data.pictures import as_picture
from xbottleneck.evaluation import runs
from xbottleneck.evaluation.runs import Record, RunFolder
from xbottleneck.evaluation.trial import MetricTraits
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import weights_of
from xbottleneck.saliency.attribution import (
    as_baselines,
    layer_name,
    make_explainer,
    names_of,
    run_explainer,
)
from xbottleneck.saliency.comparison import Row
from xbottleneck.saliency.known_answers import planted
from xbottleneck.saliency.request import MOST_ERROR, in_batches
from xbottleneck.saliency.results import Maps, visible
from xbottleneck.saliency.trial import Bench, MapTrial, Sample, is_like_regression

_CHUNK, _SHOWN, _SHOWN_SIDE = 10, 100, 112
# A model's accuracy is measured on this many images for each one that is explained.
_FOR_ACCURACY = 5


class Conditions(NamedTuple):
    """What is the same for every model and explainer. See `compare`.

    Attributes:
        rows: The rows of the data to explain.
        pool: All the rows of their split, in a random order.
    """

    rows: Tensor
    pool: Tensor
    files: Mapping[int, MaskFiles]
    measures: Mapping[str, Any]
    metrics: Sequence[Choice]
    seeds: Sequence[int]
    smooth: float
    is_planted: bool
    folder: RunFolder | None


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(digest("", tensor) for tensor in tensors)).hexdigest()


@functools.cache
def source_digest(module: str) -> str:
    """A digest of the Python files of a module's whole package."""
    top = sys.modules.get(module.partition(".")[0])
    files = [file for own in getattr(top, "__path__", ()) for file in Path(own).rglob("*.py")]
    files = sorted(files) or [Path(getattr(top, "__file__", None) or "")]
    return hashlib.sha256(b"".join(one.read_bytes() for one in files if one.is_file())).hexdigest()


def _code(kind: str, choice: Choice) -> list[str]:
    factory = installed().get(kind, choice.name).factory
    factory = getattr(factory, "func", factory)
    found = [repr(choice), source_digest(getattr(factory, "__module__", None) or "")]
    with suppress(OSError, TypeError):  # a notebook's cell is in no package
        found.append(inspect.getsource(factory))
    return found


class _Entrant:
    """One explainer with its options, as `MapTrial` calls it."""

    def __init__(self, choice: Choice, model: Any, size: Sequence[int], smooth: float) -> None:
        options = dict(choice.options)
        self.choice, self.baseline = choice, options.pop("baseline", None)
        self.explainer, layer = make_explainer(Choice(choice.name, options))
        self._layer, self._size, self._smooth = layer_name(layer, model), size, smooth

    def baselines(self, score: FrozenClassifier, x: Tensor, seed: int) -> Tensor | None:
        if self.baseline is None or x.shape[2:] == self._size:
            return as_baselines(self.baseline, x, score.backbone, seed)
        usual: Any = self.baselines(score, functional.interpolate(x, self._size, mode="area"), seed)
        return functional.interpolate(usual, (*x.shape[1:],))  # a mosaic is larger

    def explain(self, seed: int, score: FrozenClassifier, x: Tensor, target: Tensor) -> Maps:
        if self._layer is not None:
            score = score.selecting(score.selection, score.names)
            score.layer = self._layer
        baselines = self.baselines(score, x, seed)
        found = run_explainer(self.choice.name, self.explainer, score, x, target, baselines, seed)
        return found._replace(maps=smoothed(found.maps, self._smooth)) if self._smooth else found


@dataclass
class Measurement:
    """The work on one model. Every explainer gets a chunk of images before the next is read.

    Attributes:
        model: The user's own model, of which ``score`` is a copy.
    """

    name: str
    model: Any
    score: FrozenClassifier
    data: Data
    conditions: Conditions

    def __post_init__(self) -> None:
        self._benches = [
            Bench(self.score, self.data, self.conditions.pool, seed)
            for seed in self.conditions.seeds
        ]
        batches = map(self._benches[0].batch, self.conditions.rows.split(_CHUNK))
        is_regression = is_like_regression(self.score, batches)
        for bench in self._benches:
            bench.is_like_regression = is_regression
        self._skipped: dict[str, str] = {}
        self._measured: set[str] = set()

    def accuracy(self) -> Estimate | None:
        """The model's accuracy on the split, or None if the labels do not allow it."""
        bench, score, task = self._benches[0], self.score, self.score.task
        if bench.is_like_regression or score.label is not None:
            return None
        count = in_batches(score, bench.batch(bench.pool[:1])).shape[1]
        try:
            labels, _ = match_labels(self.data, score.names or list(map(str, range(count))), task)
        except XBottleneckError:
            return None
        rows = bench.pool[task.is_known(labels[bench.pool])]
        if not len(rows := rows[: _FOR_ACCURACY * len(self.conditions.rows)]):
            return None
        logits = torch.cat([in_batches(score.logits, bench.batch(own)) for own in rows.split(64)])
        hits = task.decide(logits.cpu()) == labels[rows]
        return rate(hits, labels[rows] >= 0, self.data.units[rows])

    def skipped(self) -> list[str]:
        """Why a metric has no value in any row."""
        unmeasured = (name for name in self.conditions.measures if name not in self._measured)
        reasons = [(name, self._skipped.get(name, "no image has a value")) for name in unmeasured]
        return [f"{quote(name)} was not measured on {self.name}: {why}." for name, why in reasons]

    def rows(self, choices: Sequence[Choice], advance: Callable[..., None]) -> list[Row]:
        first = self._sample(self._benches[0], self.conditions.rows[:1], False)
        entrants, probes, failures = {}, {}, {}
        for at, choice in enumerate(choices):
            try:
                entrants[at] = _Entrant(
                    choice, self.model, first.x.shape[2:], self.conditions.smooth
                )
                probes[at] = self._probe(entrants[at], first)
            except Exception as error:
                failures[at] = _failure(error)

        def chunk(part: tuple[int, int]) -> tuple[list[Record], list[Any], list[str]]:
            bench, start, found = self._benches[part[0]], part[1], []
            sample = self._sample(bench, self.conditions.rows[start : start + _CHUNK], not start)
            is_shown = not part[0] and start < _SHOWN
            for at, choice in enumerate(choices):
                advance(0, f"{without_paths(choice.label)} on {self.name}")
                try:
                    own = failures.get(at) or self._kept(entrants[at], probes[at], sample, is_shown)
                except Exception as error:
                    own = failures[at] = _failure(error)
                found.append(own)
                advance(len(sample.x))
            backbone, from_pixels = self.score.backbone, not self.data.inputs.tensor_shape
            pictures = [as_picture(backbone, x, from_pixels) for x in sample.x if is_shown]
            return found, pictures, names_of(sample.score, sample.target) * (not part[0])

        starts = range(0, len(self.conditions.rows), _CHUNK)
        parts = [(seed, start) for seed in range(len(self._benches)) for start in starts]
        records, *shown = zip(*parallel.shared_map(chunk, parts), strict=True)
        pictures, targets = ([one for part in own for one in part] for own in shown)
        return [
            self._row(choice, entrants.get(at), [one[at] for one in records], pictures, targets)
            for at, choice in enumerate(choices)
        ]

    def _sample(self, bench: Bench, rows: Tensor, is_first: bool) -> Sample:
        x, files, backbone = bench.batch(rows), self.conditions.files, self.score.backbone
        masks = [object_mask(self.data, r, files.get(r), backbone, x) for r in rows.tolist()]
        sample = Sample(bench, self.score, rows, x, torch.stack(masks).to(x.device), is_first)
        try:
            return planted(sample) if self.conditions.is_planted else sample
        except NotApplicable as reason:
            raise UsageError(f"Marks cannot be planted for {self.name}: {reason}.") from reason

    def _probe(self, entrant: _Entrant, first: Sample) -> list[float]:
        """One image's map and its plugins' metrics, which show a change that no source does.

        It also takes what an explainer does only once out of the ``seconds``.
        """
        if self.conditions.folder is None and "seconds" not in self.conditions.measures:
            return []
        theirs = [
            choice.label
            for choice in self.conditions.metrics
            if installed().get("metrics", choice.name).package != PROJECT
            and not MetricTraits.of(self.conditions.measures[choice.label]).is_cost
        ]
        record, maps = self._measure(entrant, first, theirs)
        sketch = functional.adaptive_avg_pool2d(maps.cpu(), 16).flatten().tolist()
        return sketch + [values[0] for values in record["values"].values()]

    @functools.cached_property
    def _identity(self) -> Record:
        backbone, conditions = self.score.backbone, self.conditions
        probe = backbone.probe(self.data.inputs.shape(backbone.preprocessing))
        code = [source_digest(PROJECT), *map(version, ("torch", "captum"))]
        about = [code, [_code("metrics", one) for one in conditions.metrics]]
        about.append(
            [conditions.smooth, conditions.is_planted, self._benches[0].is_like_regression]
        )
        # The tests with a known answer also read other images than those that are explained.
        about.append([runs.identity(self.data), _digest(conditions.pool), str(backbone.device)])
        model = _digest(probe.bfloat16(), *weights_of(self.score).values())
        return {"model": model, "conditions": runs.digest(about)}

    def _kept(self, entrant: _Entrant, probe: list[float], sample: Sample, shown: bool) -> Record:
        """One chunk's record, which is read from the folder if nothing behind it has changed."""
        computed = []

        def compute(_: object) -> Record:
            computed.append(True)
            record, maps = self._measure(entrant, sample, self.conditions.measures)
            size: Any = [min(side, _SHOWN_SIDE) for side in maps.shape[1:]]
            small = functional.adaptive_avg_pool2d(maps.relu().cpu(), size).numpy()
            heats = [(255 * visible(heat)).astype("uint8") for heat in small if shown]
            encoded = [base64.b64encode(heat.tobytes()).decode() for heat in heats]
            return record | {"shown": encoded, "size": size, "probe": probe}

        def is_current(record: Record) -> bool:
            slack = 1e-3 * np.abs(probe[:256]).max()
            return np.allclose(record["probe"], probe, 1e-3, slack, equal_nan=True)

        if (folder := self.conditions.folder) is None:
            return compute(None)
        given = entrant.baselines(self.score, sample.x[:1], sample.bench.seed)
        settings = self._identity | {
            "explainer": entrant.choice.name,
            "code": runs.digest(_code("explainers", entrant.choice)),
            "content": _digest(
                sample.x, sample.masks, sample.rows, *([] if given is None else [given])
            ),
            "part": [sample.bench.seed, sample.is_first, shown],
        }
        is_fresh = folder.overwrite
        (found,) = folder.results(
            [settings], compute, False, lambda r: not is_fresh and is_current(r)
        )
        return found | {"is_reused": not computed}

    def _measure(
        self, entrant: _Entrant, sample: Sample, names: Collection[str]
    ) -> tuple[Record, Tensor]:
        values, notes, skipped = {}, [], {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", XBottleneckWarning)  # the row's notes summarise them
            trial = MapTrial(functools.partial(entrant.explain, sample.bench.seed), sample)
            for name in names:
                own = torch.full((len(sample.x),), torch.nan)
                try:
                    found = self.conditions.measures[name](trial)
                    own = torch.as_tensor(found).cpu().double().reshape(len(own))
                except NotApplicable as reason:
                    skipped[name] = without_paths(first_line(reason))
                except Exception as error:
                    notes.append(f"The metric {quote(name)} failed: {first_line(error)}.")
                values[name] = own.where(own.isfinite(), torch.nan).tolist()
        record = {"values": values, "notes": notes, "skipped": skipped, "errors": trial.misses}
        return record, trial.maps

    def _row(
        self,
        choice: Choice,
        entrant: _Entrant | None,
        chunks: list[Record],
        pictures: list[Any],
        targets: list[str],
    ) -> Row:
        label, rows, measures = (
            without_paths(choice.label),
            self.conditions.rows,
            self.conditions.measures,
        )
        for chunk in (chunk for chunk in chunks if "failure" in chunk):
            return Row(self.name, label, failure=chunk["failure"], applies=chunk["applies"])
        by_seed = {
            name: np.concatenate([one["values"][name] for one in chunks]).reshape(-1, len(rows))
            for name in measures
        }
        values = {n: np.ma.masked_invalid(v).mean(0).filled(np.nan) for n, v in by_seed.items()}
        self._measured |= {name for name, own in values.items() if not np.isnan(own).all()}
        self._skipped |= {name: why for chunk in chunks for name, why in chunk["skipped"].items()}
        notes = list(dict.fromkeys(note for chunk in chunks for note in chunk["notes"]))
        errors = [error for chunk in chunks for error in chunk["errors"]]
        if missed := sum(error > MOST_ERROR for error in errors):
            notes.append(
                f"Its values miss their sum by more than 5% on {missed} of {len(errors)} images."
            )
        heats = [
            np.frombuffer(base64.b64decode(text), "uint8").reshape(chunk["size"]) / np.float32(255)
            for chunk in chunks
            for text in chunk["shown"]
        ]
        return Row(
            self.name,
            label,
            values,
            notes=notes,
            pictures=list(zip(pictures, heats, strict=True)),
            units=self.data.units[rows],
            limits={name: MetricTraits.of(one).limits for name, one in measures.items()},
            by_seed=by_seed,
            targets=targets,
            is_control=bool(getattr(entrant and entrant.explainer, "is_control", False)),
            is_reused=any(chunk.get("is_reused") for chunk in chunks),
        )


def _failure(error: Exception) -> Record:
    cause = f"{without_paths(first_line(error))}."
    return {"failure": cause, "applies": not isinstance(error, NotApplicable)}
