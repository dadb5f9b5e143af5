"""`report`: measuring and explaining whatever it is given, for one HTML page."""

import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from xbottleneck.api.evaluating import evaluate
from xbottleneck.api.protocol import require_model
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.checks import check_count, check_seed
from xbottleneck.base.choices import ChoiceLike, choose_all
from xbottleneck.base.errors import UsageError, XBottleneckWarning, warn
from xbottleneck.base.files import write_file
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.classes import are_unnamed, class_names
from xbottleneck.data.dataset import image_shape, some_rows
from xbottleneck.data.inputs import as_batch
from xbottleneck.debate.model import Debater, check_beside
from xbottleneck.evaluation.section import ReportRequest
from xbottleneck.features.cache import CacheLike
from xbottleneck.reporting.page import make_cases, report_page
from xbottleneck.saliency.report import MapSection


def report(
    model: nn.Module,
    data: DataLike,
    path: str | os.PathLike[str] = "report.html",
    *,
    debate: Debater | None = None,
    baselines: ChoiceLike | Sequence[ChoiceLike] = ("gradcam",),
    images: int = 50,
    split: str = "test",
    title: str = "Why the model decided",
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Path:
    """Write one HTML file, in which a person can see why a model decides, and correct it.

    Args:
        model: A concept model, a debate, or any classifier. A debate on a concept model shows both.
        data: The overview is measured on all of its ``split``.
        path: The file to write.
        debate: A debate to show beside ``model``.
        baselines: Explainers to show, as for `compare`. Empty for none.
        images: How many to draw from the split.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        title: The page's heading.
        seed: For the choice of images, and whatever else is random.
        cache: As for `fit`.
        progress: Show progress bars on standard error.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name the file, such as {target / 'report.html'}.")
    check_beside(model, debate)
    shown = model.decider if isinstance(model, WrappedModel) else model
    methods = [
        require_model(m)
        for m in dict.fromkeys((shown, model, debate))
        if isinstance(m, WrappedModel)
    ]
    for method in methods:
        method.require_trained("report")
    data = as_data(data, split, progress=progress)
    rows = some_rows(data, split, check_count("images", images), check_seed(seed))
    choices = choose_all("explainers", baselines)
    classifier = FrozenClassifier.copying(shown, image_shape(data))
    measure = functools.partial(
        evaluate, data=data, split=split, seed=seed, cache=cache, progress=progress
    )
    request = ReportRequest(classifier, data, split, seed, cache, progress, measure)

    def page() -> bytes:
        with torch.inference_mode(False), _noting_warnings() as notes:
            with torch.no_grad():
                logits = classifier(as_batch([data.inputs[0]], classifier.backbone))
            classes = classifier.names or class_names(logits.shape[1])
            sections = [method.section(request) for method in methods]
            sections += [MapSection(request, shown, choices)] if choices else []
            cases = list(make_cases(request, sections, rows.tolist(), classes))
        notes += data.notes
        if are_unnamed(classes) and not are_unnamed(data.classes):
            notes.append("The model's classes have no names, so they are shown by number.")
        html = report_page(request, sections, cases, classes, title, notes)
        return html.encode("utf-8", "backslashreplace")

    return write_file(target, page)


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """The page's reader must see every warning, and the caller still gets each once."""
    noted: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", XBottleneckWarning)
        yield noted
    noted += dict.fromkeys(
        str(w.message) for w in caught if issubclass(w.category, XBottleneckWarning)
    )
    for message in noted:
        warn(message)
