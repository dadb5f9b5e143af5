"""A report as one HTML file. The template makes the overview, and its scripts make the rest."""

import hashlib
import json
import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import numpy as np
import torch
from torch import Tensor

from xbottleneck.base.errors import DataError, warn
from xbottleneck.base.names import key
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.version import __version__
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.pictures import as_picture
from xbottleneck.data.schema import Concepts
from xbottleneck.data.tables.corrections import corrections_layout
from xbottleneck.data.task import UNKNOWN_CLASS, task_of
from xbottleneck.display.page import picture_uri
from xbottleneck.evaluation.section import ReportRequest, Section

_SCRIPTS = "parts arithmetic corrections labels gallery concepts debate image main"
_PICTURE_SIDE, _CHUNK = 384, 10
# What the scripts expect where no section says otherwise.
_EMPTY_CASE: dict[str, Any] = {
    "terms": None,
    "question": None,
    "readings": [],
    "debate": None,
    "baselines": [],
}


def make_cases(
    request: ReportRequest, sections: Sequence[Section], rows: list[int], classes: list[str]
) -> Iterator[dict[str, Any]]:
    """What the page shows of each image."""
    data, paths, backbone = request.data, request.data.paths, request.classifier.backbone
    root = "" if paths is None else os.path.commonpath({path.parent for path in paths})
    truth = _truths(request, classes)
    with progress_bar("Explaining images", len(rows), request.progress) as bar:
        for start in range(0, len(rows), _CHUNK):
            own = rows[start : start + _CHUNK]
            items = [data.inputs[row] for row in own]
            parts = [section.cases(own, items) for section in sections]
            for row, item, *added in zip(own, items, *parts, strict=True):
                x = as_batch([item], backbone)
                picture = as_picture(backbone, x[0], not isinstance(item, Tensor))
                assert picture is not None
                picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
                case = _EMPTY_CASE | dict(ChainMap(*added))
                if "logits" not in case:
                    with torch.no_grad():
                        case["logits"] = request.classifier.logits(x)[0].tolist()
                name = f"row {row}" if paths is None else paths[row].relative_to(root).as_posix()
                yield case | truth(row) | {"name": name, "picture": picture_uri(picture, "JPEG")}
                bar.advance()


def _truths(request: ReportRequest, classes: list[str]) -> Callable[[int], dict[str, Any]]:
    """A function from a row to its labels, as the scripts take them."""
    task = task_of(request.classifier.many_labels)
    data = one_label(request.data, classes) if len(classes) == 2 else request.data
    if task.many_labels:
        try:
            labels = align(request.data, Concepts(), classes, task).labels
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
    classes: list[str],
    title: str,
    notes: list[str],
) -> str:
    """Where two sections give the same variable, the earlier one's is shown."""
    overview = ChainMap(*(section.overview for section in sections))
    concepts, many_labels = overview.get("concepts", Concepts()), request.classifier.many_labels
    colours = matplotlib.colormaps["plasma"](np.linspace(0.15, 1, 256), bytes=True)
    # Not the model: corrections are about the images, and should outlast a new report of them.
    identity = [concepts.slots, classes, [case["name"] for case in cases], title]
    payload = {
        "id": hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        "classes": classes,
        "manyLabels": many_labels,
        "concepts": [],
        "isLive": False,
        "table": corrections_layout(concepts, classes if many_labels else None),
        "colours": colours[:, :3].flatten().tolist(),
        "cases": cases,
        "examples": {},
    }
    folder = resources.files(__package__) / "templates"
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return templates.get_template("report.html").render(
        overview,
        title=title,
        split=request.split,
        size=len(request.data.rows(request.split)),
        has_files=request.data.paths is not None,
        warnings=list(dict.fromkeys(notes + [w for one in sections for w in one.warnings])),
        count=len(cases),
        many_labels=many_labels,
        has_labels=any(
            max(case["labels"]) >= 0 if many_labels else case["label"] is not None for case in cases
        ),
        payload=payload | dict(ChainMap(*(section.payload for section in sections))),
        style=(folder / "report.css").read_text("utf-8"),
        script="\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS.split()),
        version=__version__,
    )
