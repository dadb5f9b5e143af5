"""`report`: measuring and explaining whatever it is given, for one HTML page."""

import functools
import itertools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
from torch import nn

from xbottleneck.api.evaluating import evaluate
from xbottleneck.api.holding import held
from xbottleneck.api.protocol import require_model
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.wrapped import WrappedModel
from xbottleneck.base.checks import check_count, check_seed
from xbottleneck.base.choices import Choice, ChoiceLike, choose_all
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import UsageError, XBottleneckWarning, warn
from xbottleneck.base.files import write_file
from xbottleneck.base.seeding import sample
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.classes import are_unnamed
from xbottleneck.data.dataset import image_shape
from xbottleneck.data.inputs import as_batch
from xbottleneck.debate.model import Debater, check_beside
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.features.cache import CacheLike
from xbottleneck.patterns.model import Audit
from xbottleneck.reporting.page import make_cases, report_page
from xbottleneck.reporting.rendering import html_target
from xbottleneck.saliency.libragrad import default_explainer
from xbottleneck.saliency.report import MapSection


def report(
    model: nn.Module,
    data: DataLike,
    path: str | os.PathLike[str] = "report.html",
    *,
    debate: Debater | None = None,
    audit: Audit | None = None,
    baselines: ChoiceLike | Sequence[ChoiceLike] | None = None,
    images: int = 50,
    split: str = "test",
    title: str = "Why the model decided",
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Path:
    """Write one HTML file, in which a person can see why a model decides, and correct it.

    Args:
        model: An audit, a concept model, a debate, or any classifier. An audit or a debate of a
            concept model shows both.
        data: The overview is measured on its ``split``.
        path: The file to write.
        debate: A debate to show beside ``model``.
        audit: Likewise, an audit.
        baselines: Explainers to show, as for `compare`. Empty for none. By default
            ``"libragrad"`` for a transformer, and else ``"gradcam"``.
        images: How many to show. Up to half are mistakes, or have a suspect pattern.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        title: The page's heading.
        seed: For the choice of images, and whatever else is random.
        cache: As for `fit`.
        progress: Show progress bars on standard error.
        device: As for `fit`.
    """
    target = html_target(path)
    check_beside(model, debate)
    if not isinstance(audit, Audit | None):
        raise UsageError(f"audit= takes what xb.audit gives; got {type(audit).__name__}.")
    for method in (one for one in (model, audit, debate) if isinstance(one, WrappedModel)):
        method.require_trained("report")
    data, count = as_data(data, split, progress=progress), check_count("images", images)
    rows = sample(data.rows(split), None, check_seed(seed)).tolist()
    choices = None if baselines is None else choose_all("explainers", baselines)
    image_shape(data)
    model, data = held(model, data, device, progress)
    shown, classifier = model.decider, FrozenClassifier.copying(model.decider)
    given = [one for one in dict.fromkeys((shown, model, audit, debate)) if one is not None]
    measure = functools.partial(evaluate, seed=seed, cache=cache, progress=progress)
    request = ReportRequest(classifier, data, split, seed, cache, progress, measure)

    def page() -> bytes:
        with ExitStack() as stack, torch.inference_mode(False), _noting_warnings() as notes:
            for part in (classifier, *given):
                stack.enter_context(placed(part, device))
            first = as_batch([data.inputs[0]], classifier.backbone)
            classes = classifier.names
            sections = [require_model(method).section(request) for method in given]
            maps = (
                [Choice(default_explainer(classifier, first), {})] if choices is None else choices
            )
            sections += [MapSection(request, shown, maps)] if maps else []
            cases = list(
                make_cases(request, sections, _worth_seeing(rows, sections, count), classes)
            )
        notes += data.notes
        if are_unnamed(classes) and not are_unnamed(data.classes):
            notes.append("The model's classes have no names, so they are shown by number.")
        setup = shown.setup_for(data.inputs.tensor_shape is not None)
        return report_page(request, sections, cases, setup, title, notes)

    return write_file(target, page)


def _worth_seeing(rows: list[int], sections: Sequence[Section], count: int) -> list[int]:
    """Up to half from what the sections want, in turns, and the rest from the shuffled rows."""
    turns = itertools.zip_longest(*(own for section in sections for own in section.wanted))
    allowed = set(rows)
    wanted = list(dict.fromkeys(row for turn in turns for row in turn if row in allowed))
    return sorted(list(dict.fromkeys(wanted[: count // 2] + rows))[:count])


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
