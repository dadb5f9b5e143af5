"""A report as one HTML file. The template makes the overview, and its scripts make the rest."""

from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import matplotlib
import numpy as np
import torch
from torch import Tensor

from xbottleneck.backbone.setup import Setup
from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import key, without_paths
from xbottleneck.base.progress import progress_bar
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import as_picture
from xbottleneck.data.schema import Concepts
from xbottleneck.data.tables.corrections import corrections_layout
from xbottleneck.data.task import UNKNOWN_CLASS, task_of
from xbottleneck.display.page import picture_uri
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.reporting.rendering import render, storage_id

_SCRIPTS = "parts pictures arithmetic corrections groups labels gallery image main"
_CHUNK, _MOST_POINTERS = 10, 5


def make_cases(
    request: ReportRequest,
    sections: Sequence[Section],
    rows: list[int],
    classes: list[str],
    file_names: bool,
) -> Iterator[dict[str, Any]]:
    """What the page shows of each image."""
    data, names, backbone = request.data, request.data.inputs.names(), request.classifier.backbone
    truth = truths(data, classes, request.classifier.many_labels)
    with progress_bar("Explaining images", len(rows), request.progress) as bar:
        for start in range(0, len(rows), _CHUNK):
            own = rows[start : start + _CHUNK]
            items = [data.inputs[row] for row in own]
            parts = [section.cases(own, items) for section in sections]
            for row, item, *added in zip(own, items, *parts, strict=True):
                x = as_batch([item], backbone)
                picture = as_picture(backbone, x[0], not isinstance(item, Tensor))
                assert picture is not None
                case: dict[str, Any] = {"terms": None, "question": None, "patterns": []} | dict(
                    ChainMap(*added)
                )
                if "logits" not in case:
                    with torch.no_grad():
                        case["logits"] = request.classifier.logits(x)[0].tolist()
                name = names[row] if file_names else data.inputs.alias(row)
                yield case | truth(row) | {"name": name, "picture": picture_uri(picture)}
                bar.advance()


def truths(given: Data, classes: list[str], many_labels: bool) -> Callable[[int], dict[str, Any]]:
    """A function from a row to its labels, as the scripts take them."""
    task = task_of(many_labels)
    data = one_label(given, classes) if len(classes) == 2 and not many_labels else given
    if task.many_labels:
        try:
            labels = align(given, Concepts(), classes, task).labels
        except DataError as error:
            warn(f"The data's labels are not shown. {error}")
            labels = task.unknown(len(data), len(classes))
        return lambda row: {"labels": labels[row].tolist()}
    places = {key(name): at for at, name in enumerate(classes)}

    def truth(row: int) -> dict[str, Any]:
        if data.task.many_labels or data.labels[row] == UNKNOWN_CLASS:
            return {"label": None, "labelIndex": None}
        label = data.classes[data.labels[row]]
        return {"label": label, "labelIndex": places.get(key(label))}

    return truth


def report_page(
    request: ReportRequest,
    sections: Sequence[Section],
    cases: list[dict[str, Any]],
    setup: Setup,
    title: str,
    notes: list[str],
) -> bytes:
    """Where two sections give the same variable, the earlier one's is shown."""
    classes = request.classifier.names
    overview = ChainMap(*(section.overview for section in sections))
    concepts, many_labels = overview.get("concepts", Concepts()), request.classifier.many_labels
    colours = matplotlib.colormaps["plasma"](np.linspace(0.15, 1, 256), bytes=True)
    payload = {
        "id": storage_id(request.data, concepts.slots, classes, title),
        "classes": classes,
        "manyLabels": many_labels,
        "concepts": [],
        "places": [],
        "patterns": [],
        "isLive": False,
        "table": corrections_layout(concepts, classes if many_labels else None),
        "colours": colours[:, :3].flatten().tolist(),
        "cases": cases,
    }
    ranked = sorted(sections, key=lambda one: -one.priority)
    warnings = notes + [warning for one in sections for warning in one.warnings]
    variables = {
        "title": title,
        "setup": str(setup),
        "split": request.split,
        "has_files": request.data.paths is not None,
        "warnings": list(dict.fromkeys(map(without_paths, warnings))),
        "pointers": [pointer for one in ranked for pointer in one.pointers][:_MOST_POINTERS],
        "count": len(cases),
        "many_labels": many_labels,
        "has_labels": any(
            max(case["labels"]) >= 0 if many_labels else case["label"] is not None for case in cases
        ),
        "payload": payload | dict(ChainMap(*(section.payload for section in sections))),
    }
    packages = list(dict.fromkeys(one.package for one in ranked if one.package))
    return render("report.html", _SCRIPTS, {**overview, **variables}, packages)
