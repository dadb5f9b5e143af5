"""`compare`: measuring several explainers on the same images and seeds."""

import dataclasses
import functools
import hashlib
import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base import parallel, registry
from xbottleneck.base.changes import together
from xbottleneck.base.devices import DeviceLike, choose_device
from xbottleneck.base.errors import (
    NotApplicable,
    UsageError,
    XBottleneckWarning,
    check_count,
    check_seed,
    first_line,
)
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.registry import Choice, ChoiceLike, choose_all, make
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import quote, without_paths
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data, image_shape
from xbottleneck.data.inputs import digest
from xbottleneck.data.masks import MaskFiles, mask_files, object_mask
from xbottleneck.data.pictures import as_picture
from xbottleneck.evaluation import runs
from xbottleneck.evaluation.results import choose_metrics
from xbottleneck.evaluation.runs import Record, RunFolder
from xbottleneck.evaluation.trial import MetricTraits
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import weights_of
from xbottleneck.models.wrapped import WrappedModel
from xbottleneck.saliency.attribution import as_baselines, run_explainer
from xbottleneck.saliency.comparison import Comparison, Row
from xbottleneck.saliency.metrics import Explain, MapTrial, is_like_regression
from xbottleneck.saliency.request import MOST_ERROR
from xbottleneck.saliency.results import Maps, visible
from xbottleneck.setup_check.check import check_classifier

_CHUNK, _SHOWN, _SHOWN_SIDE = 10, 6, 112
_SUMMARIES = ("comparison.csv", "comparison.json", "comparison.png")


def compare(
    models: nn.Module | Mapping[str, nn.Module],
    data: DataLike,
    explainers: Sequence[ChoiceLike] | None = None,
    metrics: Sequence[ChoiceLike] | None = None,
    *,
    images: int = 50,
    split: str = "test",
    masks: str | os.PathLike[str] | None = None,
    reference: str = "gradcam",
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Comparison:
    """Measure explainers on the predicted class. One that fails becomes a row with the reason.

    Args:
        models: A model, or a dict of models by name. A debate also stands for its classifier.
        data: The images. Their ``boxes``, if any, say where the objects are.
        explainers: Names, or pairs of a name and its options, which may hold a ``baseline``. By
            default every registered one that applies.
        metrics: Names of metrics of maps. By default all that apply.
        images: How many images to draw from the split.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        masks: A folder of masks named as the images, in place of the boxes.
        reference: The explainer that the printed differences are taken from.
        seed: The seed for the choice of images and for the explainers.
        out: A folder for the table, as CSV and JSON, and the picture. Finished work is kept there,
            so the same call resumes after an interruption.
        overwrite: Replace whatever is there, and not only an unedited output of this kind.
        progress: Show a progress bar on standard error.
        device: As for `fit`.
    """
    title = models.title if isinstance(models, WrappedModel) else "classifier"
    named = models if isinstance(models, Mapping) else {title: models}
    asked = registry.available("explainers") if explainers is None else explainers
    choices = choose_all("explainers", asked)
    if not (named and choices):
        raise UsageError("A comparison needs a model and an explainer.")
    data = as_data(data, split, progress=progress)
    measures, pool = choose_metrics(metrics, MapTrial), data.rows(split)
    rows = sample(pool, check_count("images", images), check_seed(seed)).tolist()
    files = {} if masks is None else mask_files(data, rows, Path(masks).expanduser())
    run_folder, found = None if out is None else RunFolder(out, _SUMMARIES, overwrite), []
    shape = image_shape(data)

    total = len(named) * len(choices) * len(rows)
    with torch.inference_mode(False):
        classifiers = {
            str(name): FrozenClassifier.copying(model, shape, keep_holder=True)
            for name, model in named.items()
        }
        own_data = {
            n: check_classifier(one, data, device, progress) for n, one in classifiers.items()
        }
    with torch.inference_mode(False), progress_bar("Explaining", total, progress) as bar:
        for model, score in classifiers.items():
            parallel.sync_weights(score.to(choose_device(device, score)))
            job = _Job(score, own_data[model], rows, files, measures, seed, run_folder)
            for choice in choices:
                label = without_paths(choice.label)
                bar.advance(0, f"{label} on {model}")
                try:
                    found.append(job.row(model, label, choice, bar.advance))
                except Exception as error:
                    if explainers is not None or not isinstance(error, NotApplicable):
                        cause = without_paths(first_line(error))
                        found.append(Row(model, label, failure=f"{cause}."))
    directions = {name: MetricTraits.of(metric).higher_wins for name, metric in measures.items()}
    setups = {name: one.setup(shape is not None) for name, one in classifiers.items()}
    result = Comparison(found, directions, rows, reference, setups)
    if run_folder is not None:
        with together():
            run_folder.write("comparison.csv", result.to_csv())
            run_folder.write("comparison.json", json.dumps(result.to_dict(), indent=1))
            if any(row.pictures for row in found):
                result.plot(run_folder.folder / "comparison.png", overwrite=overwrite)
            else:
                run_folder.outputs["comparison.png"].discard()
    return result


def _digest(*tensors: Tensor) -> str:
    return hashlib.sha256(b"".join(digest("", tensor) for tensor in tensors)).hexdigest()


@dataclasses.dataclass
class _Job:
    """The work on one model. Each chunk of images is stored under a digest of its content."""

    score: FrozenClassifier
    data: Data
    rows: list[int]
    files: Mapping[int, MaskFiles]
    measures: Mapping[str, Any]
    seed: int
    run_folder: RunFolder | None

    @functools.cached_property
    def identity(self) -> str:
        probe = self.score.backbone.probe(self.data.inputs.shape(self.score.backbone.preprocessing))
        return _digest(probe.bfloat16(), *weights_of(self.score).values())

    @functools.cached_property
    def is_like_regression(self) -> bool:
        starts = range(0, len(self.rows), _CHUNK)
        batches = (self._batch(self.rows[start : start + _CHUNK]) for start in starts)
        return is_like_regression(self.score, batches)

    def _batch(self, rows: list[int]) -> Tensor:
        backbone = self.score.backbone
        x = self.data.inputs.batch(rows, backbone.preprocessing)
        return backbone.accept(x.to(backbone.device))

    def row(self, model: str, label: str, choice: Choice, advance: Callable[[int], None]) -> Row:
        backbone, rows, options = self.score.backbone, self.rows, dict(choice.options)
        baseline, chunks, pictures = options.pop("baseline", None), [], []
        explainer = make("explainers", Choice(choice.name, options))
        shared = {
            "model": self.identity,
            "explainer": choice.name,
            "options": runs.digest(repr(options)),
            "metrics": repr(list(self.measures)),
        } | ({"output": "regression"} if self.is_like_regression else {})

        def explain(score: FrozenClassifier, x: Tensor, target: Tensor) -> Maps:
            baselines = as_baselines(baseline, x, backbone, self.seed)
            return run_explainer(choice.name, explainer, score, x, target, baselines, self.seed)

        def chunk(start: int) -> tuple[Record, list[Any]]:
            x = self._batch(own := rows[start : start + _CHUNK])
            masks = [object_mask(self.data, r, self.files.get(r), backbone, x) for r in own]
            stacked, given = torch.stack(masks), as_baselines(baseline, x[:1], backbone, self.seed)
            content = _digest(x, stacked, *([] if given is None else [given]))
            settings = shared | {"content": content, "part": f"{start} with seed {self.seed}"}

            def compute(_: Record) -> Record:
                return self._measure(explain, x, stacked.to(x.device), not start)

            folder, from_pixels = self.run_folder, not self.data.inputs.tensor_shape
            found = folder.results([settings], compute, False)[0] if folder else compute({})
            pairs = zip(x, np.array(found["shown"]) / 255, strict=False)
            return found, [(as_picture(backbone, one, from_pixels), heat) for one, heat in pairs]

        for found, shown in parallel.shared_map(chunk, range(0, len(rows), _CHUNK)):
            chunks.append(found)
            pictures += shown
            advance(_CHUNK)
        values = {
            metric: np.array([v for chunk in chunks for v in chunk["values"][metric]], dtype=float)
            for metric in self.measures
        }
        notes = list(dict.fromkeys(note for chunk in chunks for note in chunk["notes"]))
        errors = [error for chunk in chunks for error in chunk["errors"]]
        if missed := sum(error > MOST_ERROR for error in errors):
            notes.append(
                f"Its values miss their sum by more than 5% on {missed} of {len(rows)} images."
            )
        limits = {name: MetricTraits.of(one).limits for name, one in self.measures.items()}
        return Row(model, label, values, None, notes, pictures, self.data.units[rows], limits)

    def _measure(self, explain: Explain, x: Tensor, masks: Tensor, is_first: bool) -> Record:
        values, notes = {}, []
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", XBottleneckWarning)  # the row's notes summarise them
            trial = MapTrial(
                explain, self.score, x, masks, self.seed, is_first, self.is_like_regression
            )
            for name, metric in self.measures.items():
                own = torch.full((len(x),), torch.nan)
                try:
                    own = torch.as_tensor(metric(trial)).cpu().double().reshape(len(own))
                except NotApplicable:
                    pass
                except Exception as error:
                    notes.append(f"The metric {quote(name)} failed: {first_line(error)}.")
                values[name] = own.where(own.isfinite(), torch.nan).tolist()
        size = [min(side, _SHOWN_SIDE) for side in trial.maps.shape[1:]]
        small = functional.adaptive_avg_pool2d(trial.maps[:_SHOWN].relu().cpu(), size).numpy()  # type: ignore[arg-type]
        shown = [(255 * visible(heat)).astype(int).tolist() for heat in small if is_first]
        return {"values": values, "notes": notes, "errors": trial.misses, "shown": shown}
