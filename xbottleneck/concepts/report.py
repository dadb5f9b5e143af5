"""A concept model's part of a report, in words for a reader who does not know the library."""

import base64
import dataclasses
from contextlib import suppress
from typing import Any

import torch

from xbottleneck.backbone.probing import evaluating
from xbottleneck.base.errors import DataError, NotApplicable
from xbottleneck.base.text import percent
from xbottleneck.concepts.analyses.curves import Curves, intervention_curves
from xbottleneck.concepts.explain import Wanted, explain_image
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.term_table import term_table
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.dataset import some_rows
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.slots import SlotLayout
from xbottleneck.display.page import Headline, map_uri
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.section import (
    ReportRequest,
    Section,
    accuracy_headline,
    beside,
    label_rows,
)

_WEAKEST, _MOST_FOR_CURVE = 5, 500
_ORDERS = {"expected_change": "in the suggested order", "random": "in random order"}


class ConceptSection(Section):
    def __init__(self, request: ReportRequest, model: ConceptNetwork) -> None:
        super().__init__(request)
        self._model, data, concepts, scores = model, request.data, model.concepts, Evaluation()
        if data.concepts or data.task.is_known(data.labels[data.rows(request.split)]).any():
            scores = request.evaluate(model)
            self.warnings += scores.notes
            figures = _headlines(scores, model.many_labels)
            self.overview |= {"figures": figures, "label_rows": label_rows(scores)}
        if not concepts:
            return
        accuracy = scores.per_concept.get("concept_accuracy", {})
        weakest = sorted(scores.per_concept.get("concept_f1", {}).items(), key=lambda pair: pair[1])
        self.overview |= {
            "concepts": concepts,
            "weakest": [(n, percent(accuracy.get(n)), percent(f1)) for n, f1 in weakest[:_WEAKEST]],
        }
        some = some_rows(data, request.split, _MOST_FOR_CURVE, request.seed)
        with suppress(DataError):  # there are no true answers to give
            curves = intervention_curves(
                model,
                dataclasses.replace(data, splits={"test": some}),
                policies=list(_ORDERS),
                seed=request.seed,
                cache=request.cache,
                progress=request.progress,
            )
            self.overview["curve"] = _curve(curves)
        accuracy = model.validation.get("concept_accuracy", {}) | accuracy
        self.payload = {
            "concepts": [
                {"name": c.name, "values": c.choices, "accuracy": accuracy.get(c.name)}
                for c in concepts
            ],
            "isLive": True,
        }

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        if not (concepts := self._model.concepts):
            return [{} for _ in items]
        truth = SlotLayout(concepts).indices(align_concepts(self.request.data, concepts)[rows])
        return list(map(self._case, items, truth.tolist()))

    def _case(self, item: Any, truth: list[int]) -> dict[str, Any]:
        terms = self._terms(item)
        policy = "expected_change" if terms is None else None
        explanation = explain_image(self._model, item, None, Wanted(True, policy, "concept"))
        self.warnings += explanation.notes
        return {
            "logits": explanation.logits.tolist(),
            "terms": terms,
            "question": explanation.next_question,
            "readings": [
                {
                    "chances": [round(chance, 5) for chance in reading.probabilities.values()],
                    "truth": value,
                    "map": None if reading.grid is None else map_uri(reading.grid),
                }
                for reading, value in zip(explanation, truth, strict=True)
            ],
        }

    def _terms(self, item: Any) -> str | None:
        """The `term_table`, in base 64; None if the page cannot follow a correction."""
        model = self._model
        if self.payload["isLive"]:
            try:
                with torch.no_grad(), evaluating(model):
                    encoding = model.encode(model.embed(as_batch([item], model.backbone)))
                    table = term_table(model.head, encoding)
                return base64.b64encode(table.numpy().astype("<f4").tobytes()).decode()
            except NotApplicable as reason:
                self.payload["isLive"], self.overview["not_live"] = False, str(reason)
        return None


def _headlines(scores: Evaluation, many_labels: bool) -> list[Headline]:
    figures = accuracy_headline(scores)
    if "bottleneck_cost" in scores:
        cost = 100 * scores["bottleneck_cost"]
        title = f"{'lost' if cost > 0 else 'gained'} by deciding through concepts"
        remark = beside(scores, "plain_accuracy", "A model that skips the concepts gets {}.")
        figures.append(Headline(f"{abs(cost):.1f} points", title, remark))
    if "intervened_accuracy" in scores:
        remark = beside(
            scores, "concept_ceiling", "The true concepts alone, with no image, get {}."
        )
        value = percent(scores["intervened_accuracy"])
        figures.append(Headline(value, "are right once every concept is corrected", remark))
    if "steerability" in scores:
        donor = "image, on the labels that differ" if many_labels else "class"
        remark = f"This is steerability, tested by giving it the concepts of another {donor}."
        remark += beside(scores, "steerability_ceiling", " The concepts alone give {}.")
        value = percent(scores["steerability"])
        figures.append(
            Headline(
                value,
                "of the time, when you correct the concepts, its answer follows your correction",
                remark,
            )
        )
    return figures


def _curve(curves: Curves) -> dict[str, Any]:
    """Coordinates run from 0 to 100, left to right and top to bottom."""
    steps = len(curves.curves[0].accuracy) - 1
    low = min(int(10 * min(min(curve.accuracy) for curve in curves.curves)), 9) * 10
    lines = [
        {
            "name": _ORDERS[curve.policy],
            "points": " ".join(
                f"{100 * at / steps:.2f},{100 * (100 - 100 * value) / (100 - low):.2f}"
                for at, value in enumerate(curve.accuracy)
            ),
            "ends": [percent(curve.accuracy[at]) for at in (0, 1, -1)],
        }
        for curve in curves.curves
    ]
    ticks = [f"{value:g}%" for value in (100, (100 + low) / 2, low)]
    return {"lines": lines, "ticks": ticks, "steps": steps, "size": curves.size}
