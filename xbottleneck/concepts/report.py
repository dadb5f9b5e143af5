"""A concept model's part of a report, in words for a reader who does not know the library."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from xbottleneck.base.errors import DataError, NotApplicable
from xbottleneck.base.text import percent, plain, quote_all
from xbottleneck.concepts.analyses.common import trial_on
from xbottleneck.concepts.analyses.curves import accuracy_curve
from xbottleneck.concepts.explain import ExplainSettings, explain_image
from xbottleneck.concepts.heads import Encoding
from xbottleneck.concepts.heatmaps import concept_grids
from xbottleneck.concepts.inquiry import logit_slopes, policy_named, propagation_link, term_table
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.reading import MOVED, following, is_weak, reliability
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.dataset import some_rows
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.schema import SlotLayout
from xbottleneck.evaluation.results import Evaluation
from xbottleneck.evaluation.section import (
    Advice,
    Headline,
    Level,
    ReportRequest,
    Section,
    beside,
    describe,
    packed,
)
from xbottleneck.labelling.checks import PASSED
from xbottleneck.models.probing import evaluating
from xbottleneck.models.task import Task

_MOST_FOR_CURVE, _MOST_QUESTIONS, _MAP_SIDE = 300, 10, 12
_LEAST_FOR_CURVE, _TERMS_FOR_CURVE = 100, 5_000_000
_ORDERS = {"expected_change": "in the suggested order", "random": "in random order"}


class ConceptSection(Section):
    priority = 2

    def __init__(self, request: ReportRequest, model: ConceptNetwork) -> None:
        super().__init__(request)
        self._model, data, concepts, scores = model, request.data, model.concepts, Evaluation()
        if data.concepts or data.is_labelled(request.split) or model.mimic:
            scores = self.measure(model)
            self.show_accuracy(scores, _headlines(scores, model.task))
        if not concepts:
            return
        self.package = __package__
        f1, checks = scores.per_concept.get("concept_f1", {}), model.checks
        passed = checks.named(PASSED)
        places = {name: place for place, names in model.places.items() for name in names}
        counts = model.validation.get("concept_counts", {})
        accuracy = model.validation.get("concept_accuracy", {})
        follows = model.validation.get("follows", {}) | request.follows

        # Without labels in this split, fall back to the validation results of `fit`.
        scored = model.validation | {"concept_f1": model.validation.get("concept_f1", {}) | f1}
        weak = [name for name in concepts.names if is_weak(scored, checks, name)]
        weak.sort(key=lambda name: f1.get(name, 0))
        unscored = [n for n in concepts.names if n not in f1 and n not in weak and n not in passed]
        total = f"of its {len(concepts):,} concepts"
        if weak:
            reason = f"it predicts {len(weak):,} {total} poorly: {quote_all(map(plain, weak), 3)}"
            self.advice.append(Advice(Level.CARE, reason, "#concepts?weak"))
        if unscored:
            reason = f"{len(unscored):,} {total} could not be scored with these images' labels"
            self.advice.append(Advice(Level.CARE, reason, "#concepts?unscored"))
        self.overview |= {"concepts": concepts, "is_mimic": model.mimic, "curve": self._curve()}
        self.overview["weak"] = [(plain(name), percent(f1.get(name))) for name in weak]

        def about(name: str) -> dict[str, Any]:
            trust = reliability(checks.get(name), accuracy.get(name), *counts.get(name, ()))
            return {
                "place": places.get(name),
                "f1": f1.get(name),
                "weak": name in weak,
                "unscored": name in unscored,
                "follows": following(follows.get(name, ())),
                "isModelLabelled": name in checks,
                "reliability": trust,
            }

        self.payload = {"concepts": [describe(c) | about(c.name) for c in concepts], "isLive": True}
        self._propagation = model.propagation()
        self.overview["propagates"] = self._propagation is not None
        if self._propagation is not None:
            self.payload["propagation"] = {
                "rates": _floats(self._propagation.rates),
                "answerRates": _floats(self._propagation.answer_rates),
                "moved": MOVED,
            }

    def _curve(self) -> dict[str, Any] | None:
        """The intervention curves, by single concept as on the page, in coordinates of 0 to 100."""
        request, model = self.request, self._model
        # Choosing a question takes a term for each image, slot and class.
        affordable = _TERMS_FOR_CURVE // (len(model.concepts.slots) * len(model.classes))
        affordable *= not model.propagates
        most = min(max(affordable, _LEAST_FOR_CURVE), _MOST_FOR_CURVE)
        rows = some_rows(request.data, request.split, most, request.seed)
        with suppress(DataError):  # the data's classes may not be the model's
            trial = trial_on(model, request.data, rows, request.cache, request.progress)
            if trial.concept_values.isnan().all() or not trial.task.is_known(trial.labels).any():
                return None
            given = trial.concept_values
            curves = [
                accuracy_curve(
                    trial, given, policy_named(name), "concept", request.seed, None, _MOST_QUESTIONS
                )
                for name in _ORDERS
            ]
            return _drawn([curve.tolist() for curve in curves]) | {"size": len(rows)}
        return None

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        data, concepts = self.request.data, self._model.concepts
        if not concepts:
            return [{} for _ in items]
        truth = SlotLayout(concepts).indices(
            align_concepts(data, concepts, data.person_values)[rows]
        )
        return list(map(self._case, items, truth.tolist()))

    def _case(self, item: Any, truth: list[int]) -> dict[str, Any]:
        model = self._model
        with torch.no_grad(), evaluating(model):
            features, grids = concept_grids(
                model, as_batch([item], model.backbone), every_value=True
            )
            terms = self._terms(features)
        policy = "expected_change" if terms is None else None
        wanted = ExplainSettings(False, policy, "concept", propagation=self._propagation)
        explanation = explain_image(model, item, None, wanted)
        self.warnings += explanation.notes
        self.warnings = list(dict.fromkeys(map(self._plainly, self.warnings)))
        return {
            "logits": explanation.logits.tolist(),
            "terms": terms,
            "question": explanation.next_question,
            "original": explanation.original_name if explanation.agrees is False else None,
            "chances": [[round(p, 4) for p in one.probabilities.values()] for one in explanation],
            "truth": truth,
            "unseen": [at for at, reading in enumerate(explanation) if not reading.seen],
            "maps": None if grids is None else _maps(grids),
        }

    def _plainly(self, warning: str) -> str:
        for name in self._model.concepts.names:
            warning = warning.replace(name, plain(name))
        return warning

    def _terms(self, features: Tensor) -> dict[str, Any] | None:
        """The `term_table`, as 16-bit steps; None if the page cannot follow a correction."""
        model = self._model
        if self.payload["isLive"]:
            try:
                table = term_table(model.head, encoding := model.encode(features))
                step = float(table.abs().max()) / 32767 or 1.0
                steps = (table / step).round().numpy().astype("<i2")
                terms = {"step": step, "steps": packed(steps.tobytes())}
                return terms | self._for_propagation(encoding, table)
            except NotApplicable as reason:
                self.payload["isLive"], self.overview["not_live"] = False, str(reason)
        return None

    def _for_propagation(self, encoding: Encoding, table: Tensor) -> dict[str, Any]:
        """What the page needs to update the concepts that were not corrected."""
        if self._propagation is None:
            return {}
        head = self._model.head
        link = propagation_link(head, encoding, table)
        found = {"link": link, "logChances": _floats(head.layout.log_grid(encoding.logits.float()))}
        if link == "logit":
            slopes = head.layout.grid(logit_slopes(head, encoding).T).permute(1, 2, 0)
            found["slopes"] = _floats(slopes)
        return found


def _floats(values: Tensor) -> str:
    return packed(values.float().cpu().contiguous().numpy().astype("<f4").tobytes())


def _maps(grids: Tensor) -> dict[str, Any]:
    """Every value's map, as raw bytes. An image file's header would be larger than the map."""
    size = [min(side, _MAP_SIDE) for side in grids.shape[1:]]
    maps = functional.interpolate(grids[None], size, mode="bilinear", antialias=True)[0]
    maps = 255 * maps / maps.amax((1, 2), keepdim=True).clamp(min=1e-12)
    return {"size": size, "bytes": packed(maps.round().byte().numpy().tobytes())}


def _headlines(scores: Evaluation, task: Task) -> list[Headline]:
    figures = []

    def add(metric: str, title: str, control: str, remark: str, start: str = "") -> None:
        if metric in scores:
            more = start + beside(scores, control, remark)
            figures.append(Headline(percent(scores[metric]), title, more))

    title = "of its predictions match the classifier that it mimics"
    remark = "The concepts fail to explain {} of the variance in that classifier's scores."
    add("agreement", title, "unexplained", remark)
    title = "accuracy with meaningless words as concepts"
    remark = "The real words get {}. Accuracy alone cannot show that a concept matches its name."
    add("meaningless_accuracy", title, "word_accuracy", remark)
    if "bottleneck_cost" in scores:
        cost = 100 * scores["bottleneck_cost"]
        title = f"of accuracy {'lost' if cost > 0 else 'gained'} by predicting through concepts"
        remark = beside(scores, "plain_accuracy", "A model without concepts gets {}.")
        figures.append(Headline(f"{abs(cost):.1f} points", title, remark))
    title = "accuracy after an intervention (a correction) on every concept"
    remark = "For comparison, a separate model that is given only the true concepts gets {}."
    add("intervened_accuracy", title, "concept_ceiling", remark)
    title = "steerability: how often the prediction follows corrected concepts"
    donor = "image, on the labels that differ" if task.many_labels else "class"
    test = f"To test this, we set the concepts to those of another {donor}."
    add(
        "steerability",
        title,
        "steerability_ceiling",
        " These concepts allow about {} at best.",
        test,
    )
    return figures


def _drawn(curves: list[list[float]]) -> dict[str, Any]:
    steps, low = len(curves[0]) - 1, min(int(10 * min(map(min, curves))), 9) * 10
    lines = [
        {
            "name": name,
            "points": " ".join(
                f"{100 * at / steps:.2f},{100 * (100 - 100 * value) / (100 - low):.2f}"
                for at, value in enumerate(curve)
            ),
            "ends": [percent(curve[at]) for at in (0, 1, -1)],
        }
        for name, curve in zip(_ORDERS.values(), curves, strict=True)
    ]
    ticks = [f"{value:g}%" for value in (100, (100 + low) / 2, low)]
    return {"lines": lines, "ticks": ticks, "steps": steps}
