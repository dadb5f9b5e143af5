"""What the report and the labelling page share: their labels, and rendering to one HTML file."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from xbottleneck.base.errors import DataError, UsageError, warn
from xbottleneck.base.files import Output
from xbottleneck.base.text import key, printable
from xbottleneck.base.version import __version__
from xbottleneck.data.alignment import align, one_label
from xbottleneck.data.corrections import corrections_layout
from xbottleneck.data.dataset import Data
from xbottleneck.data.schema import Concepts
from xbottleneck.evaluation.section import picture_uri
from xbottleneck.models.task import UNKNOWN_CLASS, Task


def page_output(path: str | os.PathLike[str], kind: str, overwrite: bool) -> Output:
    target = Path(path).expanduser()
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name the file, such as {target / 'report.html'}.")
    if target.suffix.lower() not in (".html", ".htm", ""):
        raise UsageError(f"The {kind} is a web page, so name an .html file; got {target}.")
    return Output(target, kind, overwrite)


def labelling_payload(
    data: Data, concepts: Concepts, classes: list[str], task: Task, page: object, places: list[str]
) -> dict[str, Any]:
    """What a page's scripts need in order to collect corrections and to download them.

    The browser stores corrections under the ``id``. That depends on the images and on ``page`` but
    not on the model, so corrections survive retraining.
    """
    folder = len(data) if data.paths is None else os.path.commonpath({p.parent for p in data.paths})
    identity = json.dumps([folder, concepts.slots, classes, page])
    return {
        "id": hashlib.sha256(identity.encode()).hexdigest()[:16],
        "classes": classes,
        "manyLabels": task.many_labels,
        "places": places,
        "table": corrections_layout(concepts, classes if task.many_labels else None, places),
    }


def truths(given: Data, classes: list[str], task: Task) -> Callable[[int], dict[str, Any]]:
    """A function from a row to its true labels, in the form that the page's scripts read."""
    data = one_label(given, classes) if len(classes) == 2 else given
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


def _as_text(value: object) -> object:
    is_plain = isinstance(value, str) and not isinstance(value, markupsafe.Markup)
    return printable(value) if is_plain else value


def render(
    template: str, scripts: str, variables: Mapping[str, Any], packages: Sequence[str] = ()
) -> bytes:
    """Render a self-contained page.

    Args:
        scripts: The names of the scripts to embed, separated by spaces. The last starts the page.
        packages: The packages that add a section. The template gets their blocks as ``parts``.
    """

    def text(package: Any, name: str) -> str:
        file = resources.files(package) / "templates" / name
        return file.read_text("utf-8") if file.is_file() or name != "section.js" else ""

    loader = jinja2.PackageLoader(__package__)
    pages = jinja2.Environment(loader=loader, autoescape=True, finalize=_as_text)
    pages.filters |= {"uri": picture_uri, "sentence": lambda text: f"{text[:1].upper()}{text[1:]}."}
    pages.filters["wrapping"] = lambda name: markupsafe.Markup("_<wbr>").join(
        printable(name).split("_")
    )
    pages.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    parts: dict[str, markupsafe.Markup] = defaultdict(markupsafe.Markup)
    for section in (pages.from_string(text(one, "section.html")) for one in packages):
        for slot, block in section.blocks.items():
            parts[slot] += markupsafe.Markup("".join(block(section.new_context({**variables}))))
    code = [text(__package__, f"{name}.js") for name in scripts.split()]
    code[-1:-1] = [text(one, "section.js") for one in packages]
    shared = {"style": text(__package__, "page.css"), "script": "\n".join(code), "parts": parts}
    html = pages.get_template(template).render(variables, version=__version__, **shared)
    return html.encode("utf-8", "backslashreplace")
