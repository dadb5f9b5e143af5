"""A report as one HTML file. The overview is made here, the rest by the scripts in `templates`."""

import base64
import hashlib
import io
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
import matplotlib
import numpy as np
from PIL import Image
from torch import Tensor

from xbottleneck.data.tables import returned
from xbottleneck.names import key
from xbottleneck.reporting import transcript
from xbottleneck.reporting.map_plots import visible
from xbottleneck.reporting.overview import method_title, overview
from xbottleneck.results import Debate
from xbottleneck.results.reports import Case, Findings
from xbottleneck.version import __version__

_SCRIPTS = ("parts", "arithmetic", "corrections", "gallery", "concepts", "debate", "image", "main")
_PICTURE_SIDE, _MAP_SIDE = 384, 112


def report_page(findings: Findings, cases: Sequence[Case]) -> str:
    examples: dict[int, list[str]] = {}
    concepts, first = findings.concepts, cases[0].explanation
    colours = matplotlib.colormaps["plasma"](np.linspace(0.15, 1, 256), bytes=True)
    # Not the model: corrections are about the images, and should outlast a new report of them.
    identity = [concepts.slots, findings.classes, [case.name for case in cases], findings.title]
    measured = findings.scores.per_concept.get("concept_accuracy", {}) if findings.scores else {}
    payload = {
        "id": hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16],
        "classes": findings.classes,
        "concepts": [
            {
                "name": c.name,
                "values": c.choices,
                "accuracy": measured.get(c.name, reading.validation_accuracy),
            }
            for c, reading in zip(concepts, first or (), strict=True)
        ],
        "isLive": bool(concepts) and findings.not_live is None,
        "table": returned.layout(concepts),
        "colours": colours[:, :3].flatten().tolist(),
        "cases": [_case(case, findings, examples) for case in cases],
        "examples": examples,
    }
    folder = resources.files(__package__) / "templates"
    templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
    return templates.get_template("report.html").render(
        findings=findings,
        warnings=list(dict.fromkeys(findings.warnings + (first.notes if first else []))),
        count=len(cases),
        has_labels=any(case.label is not None for case in cases),
        payload=payload,
        style=(folder / "report.css").read_text("utf-8"),
        script="\n".join((folder / f"{name}.js").read_text("utf-8") for name in _SCRIPTS),
        version=__version__,
        **overview(findings),
    )


def _case(case: Case, findings: Findings, examples: dict[int, list[str]]) -> dict[str, Any]:
    picture, places = case.image.copy(), {key(n): at for at, n in enumerate(findings.classes)}
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    terms = None if case.terms is None else case.terms.numpy().astype("<f4").tobytes()
    return {
        "name": case.name,
        "picture": _uri(picture, "JPEG"),
        "label": case.label,
        "labelIndex": None if case.label is None else places.get(key(case.label)),
        "logits": case.logits.tolist(),
        "terms": terms and base64.b64encode(terms).decode(),
        "question": case.explanation and case.explanation.next_question,
        "readings": [
            {
                "chances": [round(chance, 5) for chance in reading.probabilities.values()],
                "truth": truth,
                "map": None if reading.grid is None else _map(reading.grid),
            }
            for reading, truth in zip(case.explanation or (), case.truth, strict=True)
        ],
        "debate": case.debate and _debate(case.debate, examples),
        "baselines": [
            {
                "name": method_title(one.method),
                "map": _map(visible(one.map.numpy())),
                "isBlank": not bool((one.map > 0).any()),
                "error": one.error,
            }
            for one in case.baselines
        ],
    }


def _debate(debate: Debate, examples: dict[int, list[str]]) -> dict[str, Any]:
    for argument in (a for a in debate.arguments if a.feature not in examples):
        examples[argument.feature] = [_uri(crop, "JPEG") for crop in argument.examples]
    return {
        "decision": transcript.headline(debate),
        "isContested": debate.contested,
        "ending": [
            f"The proponent {transcript.stance(debate, 'pro')}; "
            f"the opponent {transcript.stance(debate, 'con')}.",
            transcript.verdict(debate),
        ],
        "doubt": None if debate.trusted else debate.notes[0],
        "arguments": [
            {
                "claim": argument.claim_name,
                "weight": round(argument.weight, 2),
                "won": argument.strength > 0,
                "feature": argument.feature,
                "map": _map(argument.map),
            }
            for argument in debate.arguments
        ],
    }


def _map(heat: Tensor | np.ndarray) -> str:
    """An H×W map in 0..1, as a grey picture."""
    picture = Image.fromarray(np.rint(255 * np.asarray(heat)).astype(np.uint8))
    picture.thumbnail((_MAP_SIDE, _MAP_SIDE))
    return _uri(picture, "JPEG" if max(picture.size) > 32 else "PNG")


def _uri(picture: Image.Image, form: str) -> str:
    buffer = io.BytesIO()
    picture.save(buffer, form, quality=90, optimize=True)
    return f"data:image/{form.lower()};base64,{base64.b64encode(buffer.getvalue()).decode()}"
