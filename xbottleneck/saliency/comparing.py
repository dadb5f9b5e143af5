"""`compare`: measuring several explainers on the same images and seeds."""

import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xbottleneck.base import parallel, registry
from xbottleneck.base.changes import together
from xbottleneck.base.devices import DeviceLike, choose_device
from xbottleneck.base.errors import UsageError, check_count, check_number, check_seed
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.registry import ChoiceLike, choose_all, is_choice
from xbottleneck.base.seeding import sample
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import image_shape
from xbottleneck.data.masks import mask_files
from xbottleneck.evaluation.results import choose_metrics
from xbottleneck.evaluation.runs import RunFolder
from xbottleneck.evaluation.trial import MetricTraits
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.wrapped import WrappedModel
from xbottleneck.saliency.comparison import Comparison
from xbottleneck.saliency.measuring import Conditions, Measurement, source_digest
from xbottleneck.saliency.trial import MapTrial
from xbottleneck.setup_check.check import check_classifier

_SUMMARIES = [f"comparison.{form}" for form in ("csv", "json", "tex", "html", "png")]
_SUMMARIES.append("scores.png")
_STANDARD = 'For all, pass explainers="all" and metrics="all", or --explainer all --metric all.'
_PLANTED = (
    "Every row is measured on a copy of its model that was fine-tuned to go by two small marks. "
    "Each image has both, and the object is the target's mark."
)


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
    smooth: float = 0.0,
    planted: bool = False,
    seed: int = 0,
    seeds: int = 1,
    out: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Comparison:
    """Measure explainers on the predicted class. One that fails becomes a row with the reason.

    Args:
        models: A model, or a dict of models by name. A debate also stands for its classifier.
        data: The images. Their ``boxes``, if any, say where the objects are.
        explainers: Names, or pairs of a name and its options, which may hold a ``baseline`` or a
            ``layer``. ``"all"`` is every registered one. The default is a short standard set.
        metrics: Names of metrics of maps, or ``"all"``. The default leaves out the slow ones.
        images: How many images to draw from the split.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        masks: A folder of masks named as the images, in place of the boxes.
        reference: The explainer that the differences are taken from.
        smooth: Blur every row's maps by a Gaussian of this width, as a share of the image's side.
        planted: Measure on images with planted marks. See `compare_on_shortcut`.
        seed: The seed for the choice of images, and the first seed for the measurements.
        seeds: How many times to measure the same images, each time with the next seed.
        out: A folder for the page, the table as CSV, JSON and LaTeX, and the pictures. Finished
            work is kept there, so the same call resumes unless the code has changed.
        overwrite: Measure everything again, and replace even outputs that were edited.
        progress: Show a progress bar on standard error.
        device: As for `fit`.
    """
    title = models.title if isinstance(models, WrappedModel) else "classifier"
    named = models if isinstance(models, Mapping) else {title: models}
    named = {str(name): model for name, model in named.items()}
    chosen = _expanded(explainers, "explainers")
    if chosen is None:
        chosen = _names("explainers", lambda one: getattr(one, "default", True))
    if not (named and (choices := choose_all("explainers", chosen))):
        raise UsageError("A comparison needs a model and an explainer.")
    metrics = ["pointing", "energy"] if metrics is None and planted else metrics
    asked = _expanded(metrics, "metrics", lambda one: MetricTraits.of(one).suits(MapTrial.kinds))
    measures, data = choose_metrics(asked, MapTrial), as_data(data, split, progress=progress)
    pool, shape = data.rows(split), image_shape(data)
    rows = sample(pool, check_count("images", images), check_seed(seed))
    folder = None if out is None else RunFolder(out, _SUMMARIES, overwrite)
    conditions = Conditions(
        rows,
        sample(pool, None, seed),
        {} if masks is None else mask_files(data, rows.tolist(), Path(masks).expanduser()),
        measures,
        choose_all("metrics", list(measures) if asked is None else asked),
        range(seed, seed + check_count("seeds", seeds)),
        check_number("smooth", smooth, 0, 1),
        planted,
        folder,
    )
    source_digest.cache_clear()

    found, accuracies, notes = [], {}, [_PLANTED] * planted
    with torch.inference_mode(False):
        classifiers = {
            name: FrozenClassifier.copying(model, shape, keep_holder=True)
            for name, model in named.items()
        }
        own_data = {
            n: check_classifier(one, data, device, progress) for n, one in classifiers.items()
        }
    total = len(named) * len(choices) * len(rows) * seeds
    with torch.inference_mode(False), progress_bar("Explaining", total, progress) as bar:
        for name, score in classifiers.items():
            parallel.sync_weights(score.to(choose_device(device, score)))
            measurement = Measurement(name, named[name], score, own_data[name], conditions)
            found += measurement.rows(choices, bar.advance)
            accuracies[name] = measurement.accuracy()
            notes += measurement.skipped() if metrics is not None else []
    if smooth:
        notes.append(f"Every map is blurred by {smooth:.1%} of the image's side.")
    if explainers is None:
        found = [row for row in found if row.applies]
        notes.append(f"These are the standard explainers. {_STANDARD}")
    traits = {name: MetricTraits.of(metric) for name, metric in measures.items()}
    result = Comparison(
        found,
        {name: one.higher_wins for name, one in traits.items()},
        rows.tolist(),
        reference,
        {name: one.setup(shape is not None) for name, one in classifiers.items()},
        accuracies,
        notes,
        traits,
    )
    if folder is not None:
        _write(result, folder)
    return result


def _names(kind: str, keep: Callable[[Any], bool]) -> list[str]:
    """The registered names, in the order of their packages."""
    known = registry.installed().components[kind]
    return [name for name, component in known.items() if keep(component.example())]


def _expanded(
    given: Iterable[ChoiceLike] | None, kind: str, keep: Callable[[Any], bool] = lambda _: True
) -> list[Any] | None:
    """The choices, with ``"all"`` replaced by those that are not named beside it."""
    if given is None:
        return None
    listed: list[Any] = [given] if is_choice(given) else list(given)
    named = [one for one in listed if one not in ("all", ("all", {}))]
    if len(named) == len(listed):
        return listed
    taken = {choice.name for choice in choose_all(kind, named)}
    return [name for name in _names(kind, keep) if name not in taken] + named


def _write(result: Comparison, folder: RunFolder) -> None:
    with together():
        folder.write("comparison.csv", result.to_csv())
        folder.write("comparison.json", json.dumps(result.to_dict(), indent=1))
        folder.write("comparison.tex", result.to_latex())
        folder.write("comparison.html", result.to_html())
        for name, plot in (("comparison.png", result.plot), ("scores.png", result.plot_scores)):
            if any("mean" in line for line in result.records()):
                plot(folder.folder / name, overwrite=folder.overwrite)
            else:
                folder.outputs[name].discard()
