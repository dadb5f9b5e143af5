"""From a template, its scripts and its data to one HTML file that needs nothing else."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import markupsafe

from xbottleneck.base.errors import UsageError
from xbottleneck.base.files import Output
from xbottleneck.base.text import printable
from xbottleneck.base.version import __version__
from xbottleneck.data.dataset import Data
from xbottleneck.evaluation.section import picture_uri


def page_output(path: str | os.PathLike[str], kind: str, overwrite: bool) -> Output:
    target = Path(path).expanduser()
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name the file, such as {target / 'report.html'}.")
    if target.suffix.lower() not in (".html", ".htm", ""):
        raise UsageError(f"The {kind} is a web page, so name an .html file; got {target}.")
    return Output(target, kind, overwrite)


def storage_id(data: Data, *about: object) -> str:
    """Names a reader's changes in their browser. They are about the images, so outlast a model."""
    folder = len(data) if data.paths is None else os.path.commonpath({p.parent for p in data.paths})
    return hashlib.sha256(json.dumps([folder, *about]).encode()).hexdigest()[:16]


def _as_text(value: object) -> object:
    is_plain = isinstance(value, str) and not isinstance(value, markupsafe.Markup)
    return printable(value) if is_plain else value


def render(
    template: str, scripts: str, variables: Mapping[str, Any], packages: Sequence[str] = ()
) -> bytes:
    """``scripts`` are the names of some, with spaces between. The last starts the page.

    Args:
        packages: Those of the sections. The template gets their blocks, joined, as ``parts``.
    """

    def text(package: Any, name: str) -> str:
        file = resources.files(package) / "templates" / name
        return file.read_text("utf-8") if file.is_file() or name != "section.js" else ""

    loader = jinja2.PackageLoader(__package__)
    pages = jinja2.Environment(loader=loader, autoescape=True, finalize=_as_text)
    pages.filters |= {"uri": picture_uri, "sentence": lambda text: f"{text[:1].upper()}{text[1:]}."}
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
