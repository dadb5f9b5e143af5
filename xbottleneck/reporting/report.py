"""`report`: a model's metrics and explanations, as one HTML page."""

import functools
import itertools
import os
import warnings
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch
from torch import Tensor

from xbottleneck.api.protocol import require_model
from xbottleneck.api.running import checked_model, evaluate
from xbottleneck.auditing.audit import Audit
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import (
    UsageError,
    XBottleneckWarning,
    check_count,
    check_seed,
    warn,
)
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.registry import Choice, ChoiceLike, choose_all
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import without_paths
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data, image_shape
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import as_picture
from xbottleneck.data.schema import Concepts
from xbottleneck.debate.model import Debater, check_beside
from xbottleneck.evaluation.section import (
    Advice,
    Command,
    Level,
    ReportRequest,
    Section,
    picture_uri,
)
from xbottleneck.features.cache import CacheLike
from xbottleneck.models.classifier import ClassifierHolder, FrozenClassifier
from xbottleneck.models.declaration import Setup
from xbottleneck.models.probing import same_output
from xbottleneck.models.task import are_unnamed
from xbottleneck.models.wrapped import Saveable, WrappedModel, as_model
from xbottleneck.reporting.rendering import labelling_payload, page_output, render, truths
from xbottleneck.saliency.libragrad import default_explainer
from xbottleneck.saliency.report import MapSection
from xbottleneck.swaps.audited import require_audit

_SCRIPTS = "parts pictures arithmetic corrections groups labels gallery image main"
_CHUNK = 10
_EMPTY_CASE: dict[str, Any] = {"terms": None, "question": None, "patterns": []}
_VERDICTS = {
    Level.PASS: "Yes, as far as these tests go",
    Level.CARE: "Only with care",
    Level.UNKNOWN: "This report cannot say",
    Level.STOP: "No, do not ship it yet",
}
_IN_PYTHON = {
    "repair": Command("audit.remove(audit.shortcuts, data)", 'audit.remove("marks.json", data)'),
    "gate": Command(
        'assert xb.audit(net, data).verdict == "pass"',
        'assert xb.audit(net, data, allow="marks.json").verdict == "pass"',
    ),
    "recheck": Command("print(xb.audit(repaired, data))"),
}


def _cases(
    request: ReportRequest, sections: Sequence[Section], rows: list[int], file_names: bool
) -> Iterator[dict[str, Any]]:
    """What the page shows of each image."""
    data, names, backbone = request.data, request.data.inputs.names(), request.classifier.backbone
    truth = truths(data, request.classifier.names, request.classifier.task)
    with progress_bar("Explaining images", len(rows), request.progress) as bar:
        for start in range(0, len(rows), _CHUNK):
            own = rows[start : start + _CHUNK]
            items = [data.inputs[row] for row in own]
            parts = [section.cases(own, items) for section in sections]
            for row, item, *added in zip(own, items, *parts, strict=True):
                x = as_batch([item], backbone)
                picture = as_picture(backbone, x[0], not isinstance(item, Tensor))
                assert picture is not None
                case = dict(ChainMap(*added, _EMPTY_CASE))
                if "logits" not in case:
                    with torch.no_grad():
                        case["logits"] = request.classifier.logits(x)[0].tolist()
                name = names[row] if file_names else data.inputs.alias(row)
                yield case | truth(row) | {"name": name, "picture": picture_uri(picture)}
                bar.advance()


def _is_labelled(case: dict[str, Any]) -> bool:
    return max(case["labels"]) >= 0 if "labels" in case else case["label"] is not None


def _advice(sections: Sequence[Section], is_measured: bool) -> list[Advice]:
    """Every section's advice, the most serious first."""
    advice = [one for section in sections for one in section.advice]
    if not is_measured:
        reason = "the images have no labels for its classes, so its accuracy was not measured"
        advice.append(Advice(Level.UNKNOWN, reason))
    if not any(one.is_test for one in sections):
        advice.append(Advice(Level.CARE, sections[0].unaudited))
    return sorted(dict.fromkeys(advice), key=lambda one: -one.level)


def _page(
    request: ReportRequest,
    sections: Sequence[Section],
    cases: list[dict[str, Any]],
    setup: Setup,
    title: str,
    notes: list[str],
) -> bytes:
    """Render the report. If two sections set the same variable, the earlier one wins."""
    classes = request.classifier.names
    overview = ChainMap(*(section.overview for section in sections))
    task, concepts = request.classifier.task, overview.get("concepts", Concepts())
    colours = matplotlib.colormaps["plasma"](np.linspace(0.15, 1, 256), bytes=True)
    payload = labelling_payload(request.data, concepts, classes, task, title, [])
    payload |= {"cases": cases, "colours": colours[:, :3].flatten().tolist()}
    payload |= {"concepts": [], "patterns": [], "isLive": False}  # unless a section has them
    ranked = sorted(sections, key=lambda one: -one.priority)
    warnings = notes + [warning for one in sections for warning in one.warnings]
    advice = _advice(ranked, bool(overview.get("figures")))
    verdict = sections[0].ruling or advice[0]
    variables = {
        "title": title,
        "setup": str(setup),
        "split": request.split,
        "has_files": request.data.paths is not None,
        "warnings": list(dict.fromkeys(map(without_paths, warnings))),
        "verdict": verdict,
        "ruling": _VERDICTS[verdict.level],
        "advice": [one for one in advice if one.reason != verdict.reason],
        "count": len(cases),
        "favours": any(rows for one in sections for rows in one.wanted)
        and len(cases) < len(request.data.rows(request.split)),
        "many_labels": task.many_labels,
        "has_labels": any(map(_is_labelled, cases)),
        "payload": payload | dict(ChainMap(*(section.payload for section in sections))),
    }
    packages = list(dict.fromkeys(one.package for one in ranked if one.package))
    return render("report.html", _SCRIPTS, {**overview, **variables}, packages)


def report(
    model: Any,
    data: DataLike,
    path: str | os.PathLike[str] = "report.html",
    *,
    debate: Debater | None = None,
    audit: Audit | None = None,
    baselines: ChoiceLike | Sequence[ChoiceLike] | None = None,
    images: int = 50,
    split: str = "test",
    title: str = "Why the model decided",
    file_names: bool = True,
    commands: Mapping[str, Command] | None = None,
    overwrite: bool = False,
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
    device: DeviceLike = "auto",
) -> Path:
    """Write one HTML file that explains a model's predictions, and collects a reader's corrections.

    Args:
        model: An audit, a repair, a concept model, a debate, or any classifier. An audit or a
            debate of a concept model shows both.
        data: The images to evaluate on and to show.
        path: The file to write.
        debate: A debate of ``model``, or of the classifier that it mimics, to show beside it.
        audit: An audit of ``model``, or of the classifier that it mimics, to show beside it.
        baselines: Saliency methods to show, as for `compare`. An empty list shows none. The default
            is ``"libragrad"`` for a transformer, and otherwise ``"gradcam"``.
        images: How many images to show. Up to half are mistakes, or have a suspect pattern.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        title: The page's heading.
        file_names: False identifies each image by a checksum, in case its file name is private.
            `load_images` accepts those checksums in a downloaded table.
        commands: The shell commands that an audit's page offers to copy, in place of Python code.
        overwrite: Replace the file even if it was edited, or is of another kind.
        seed: The seed for the choice of images, and for any other sampling.
        cache: As for `fit`.
        progress: Show progress bars on standard error.
        device: As for `fit`.
    """
    output = page_output(path, "report", overwrite)
    check_beside(model, debate)
    methods = [as_model(model), None if audit is None else require_audit(audit).network, debate]
    for one in (one for one in methods if isinstance(one, WrappedModel)):
        one.require_trained("report")
    data, count = as_data(data, split, progress=progress), check_count("images", images)
    rows = sample(data.rows(split), None, check_seed(seed)).tolist()
    choices = None if baselines is None else choose_all("explainers", baselines)
    image_shape(data)
    network, data = checked_model(model, data, device, progress, (audit, debate))
    model = model if isinstance(model, Saveable) else network
    shown, classifier = network.decider, FrozenClassifier.copying(network.decider)
    for name, other in (("audit", audit), ("debate", debate)):
        if other not in (None, model):
            _check_same_model(name, as_model(other), classifier, data)
    # An audit or a debate measures the classifier that it holds, unless that has a section too.
    own = [] if shown is network else [shown]
    given = [one for one in dict.fromkeys((*own, model, audit, debate)) if one is not None]
    measure = functools.partial(evaluate, seed=seed, cache=cache, progress=progress)
    follows = next((one.follows for one in given if isinstance(one, Audit)), {})
    how = split, seed, cache, progress, measure, follows, {**_IN_PYTHON, **(commands or {})}
    request = ReportRequest(shown, classifier, data, *how)

    def page() -> bytes:
        with ExitStack() as stack, torch.inference_mode(False), _noting_warnings() as notes:
            for part in (classifier, *map(as_model, given)):
                stack.enter_context(placed(part, device))
            first = as_batch([data.inputs[0]], classifier.backbone)
            sections = [require_model(method).section(request) for method in given]
            maps = choices
            if maps is None and classifier.backbone.tap(first) is not None:
                maps = [Choice(default_explainer(classifier, first), {})]
            sections += [MapSection(request, shown, maps)] if maps else []
            chosen = _worth_seeing(rows, sections, count)
            cases = list(_cases(request, sections, chosen, file_names))
        notes += data.notes
        if are_unnamed(classifier.names) and not are_unnamed(data.classes):
            notes.append("The model's classes have no names, so they are shown by number.")
        setup = shown.setup_for(data.inputs.tensor_shape is not None)
        return _page(request, sections, cases, setup, title, notes)

    return output.write(page)


def _check_same_model(
    name: str, other: ClassifierHolder, shown: FrozenClassifier, data: Data
) -> None:
    """Require the weights and preprocessing of the shown model, or of the one that it mimics."""
    candidates = [shown, *(shown.wrapped.originals if shown.wrapped else ())]
    item = data.inputs[0]
    ours, theirs = (as_batch([item], one.backbone).float().cpu() for one in (shown, other))
    if not any(map(other.classifier.has_weights_of, candidates)):
        raise UsageError(
            f"{name}= is of another model than this one, so its results do not apply. Make one "
            "for this model, or give it a report of its own."
        )
    if not same_output(ours, theirs, 1e-3):
        raise UsageError(
            f"{name}= has this model's weights, but was made with other preprocessing. Make it "
            "again, or give it a report of its own."
        )


def _worth_seeing(rows: list[int], sections: Sequence[Section], count: int) -> list[int]:
    """Take up to half of the rows from the sections' requests, in turns, and the rest at random."""
    turns = itertools.zip_longest(*(own for section in sections for own in section.wanted))
    allowed = set(rows)
    wanted = list(dict.fromkeys(row for turn in turns for row in turn if row in allowed))
    return sorted(list(dict.fromkeys(wanted[: count // 2] + rows))[:count])


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """Collect our warnings for the page's reader, and then give each to the caller once."""
    noted: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", XBottleneckWarning)
        yield noted
    noted += dict.fromkeys(
        str(w.message) for w in caught if issubclass(w.category, XBottleneckWarning)
    )
    for message in noted:
        warn(message)
