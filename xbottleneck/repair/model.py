"""A repaired classifier, with the verdict on its repair and its section of a report."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import joined, percent, printable, table_text
from xbottleneck.data.dataset import Data
from xbottleneck.data.pictures import picture_of
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.section import AccuracySection, Advice, Level, ReportRequest, Section
from xbottleneck.models import saved_transforms
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.onnx_export import to_onnx
from xbottleneck.models.probing import probe_input
from xbottleneck.models.task import UNKNOWN_CLASS, as_marks, columns
from xbottleneck.models.wrapped import Saved
from xbottleneck.repair.verdict import (
    CANNOT_TELL,
    HEADINGS,
    MENDED,
    NO_BETTER,
    PARTLY,
    Change,
    RepairVerdict,
    Retest,
)

_MOST_MEASURED, _MOST_PICTURED = 600, 4
_ADVICE = {
    PARTLY: Advice(Level.CARE, "the repair only partly worked"),
    CANNOT_TELL: Advice(Level.UNKNOWN, "real images do not confirm that the repair worked"),
    NO_BETTER: Advice(Level.STOP, "the repair did not help"),
}


class _LogitsGraph(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.model(x),)


class OriginalPredictions(NamedTuple):
    """What the original model predicted for the held-out rows of the data with this identity."""

    data: str
    rows: Tensor
    labels: Tensor
    predictions: Tensor


class Repaired(BareClassifier):
    """The model that `Audit.remove` returns. Calling it gives logits. Printing shows its verdict.

    Attributes:
        classes: The class names.
        verdict: ``"mended"``, ``"partly"``, ``"no better"`` or ``"cannot tell"``.
        reason: The reason for the verdict, and what data would settle any doubt.
        is_worse: Whether it is significantly worse. It is then saved only after `accept`.
        changes: A `Change` for each figure that was measured before and after the repair.
        notes: Caveats about those figures.
        retests: The swap tests, with their pictures. They are not saved.
    """

    saved_as = "repaired"

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        verdict: RepairVerdict,
        changes: list[Change],
        notes: list[str],
        retests: Sequence[Retest] = (),
        before: OriginalPredictions | None = None,
    ) -> None:
        super().__init__(classifier, classes)
        self.verdict, self.reason, self.is_worse = verdict
        self.changes, self.notes, self._is_accepted = changes, notes, False
        self.retests, self._before = retests, before
        self.eval()

    @property
    def model(self) -> nn.Module:
        """A model of the audited one's own kind, with the new weights."""
        return self.classifier.wrapped or self.backbone.net

    def accept(self) -> Self:
        """Allow the model to be saved and exported although it is worse."""
        self._is_accepted = True
        return self

    def require_accepted(self) -> None:
        if self.is_worse and not self._is_accepted:
            raise UsageError(
                f"The repaired model is not saved. {self.reason} To keep it all the same, call its "
                "accept() first, or pass --force to the command."
            )

    def to_dict(self) -> dict[str, Any]:
        return {**self._results(), "setup": self.setup.to_dict()}

    def _results(self) -> dict[str, Any]:
        verdict = {name: getattr(self, name) for name in RepairVerdict._fields}
        return verdict | {"changes": [one._asdict() for one in self.changes], "notes": self.notes}

    def __repr__(self) -> str:
        rows = [
            [printable(one.what), percent(one.before), percent(one.after), f"{one.size:,}"]
            for one in self.changes
        ]
        table = [table_text([["", "before", "after", "of"], *rows], {1, 2, 3}), ""] * bool(rows)
        first = printable(f"{HEADINGS[self.verdict]}. {self.reason}")
        return "\n".join([first, "", *table, *map(printable, self.notes), str(self.setup)])

    def section(self, request: ReportRequest) -> Section:
        return RepairSection(request, self)

    def to_onnx(self, corrections: bool) -> bytes:
        self.require_accepted()
        shape = self.backbone.input_shape or ()
        facts: dict[str, Any] = {"classes": self.classes, "many_labels": self.many_labels}
        facts["preprocessing"] = saved_transforms.for_export(self.backbone)
        return to_onnx(
            _LogitsGraph(self), lambda n: {"input": probe_input(shape, n)}, ["logits"], facts
        )

    def config(self) -> dict[str, Any]:
        self.require_accepted()
        return {"model": self.saved_as, **super().config(), **self._results()}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        verdict = RepairVerdict(*(config[name] for name in RepairVerdict._fields))
        changes = [Change(**change) for change in config["changes"]]
        classifier = cls.saved_classifier(config, saved)
        return cls(classifier, config["classes"], verdict, changes, config["notes"]).accept()


class RepairSection(AccuracySection):
    """A repair's part of a report."""

    package, priority = __package__, 4
    # A repair tests only the classes that it changed.
    unaudited = "the new model still needs an audit of its own"

    def __init__(self, request: ReportRequest, repaired: Repaired) -> None:
        super().__init__(request, repaired, _MOST_MEASURED)
        if repaired.verdict == MENDED:
            self.unaudited = f"the repair worked, but {self.unaudited}"
        elif repaired.changes:
            self.advice.append(_ADVICE[repaired.verdict])
        else:
            self.advice.append(Advice(Level.UNKNOWN, "the repair had nothing to remove"))
        pictured = [one for one in repaired.retests if one.before.examples]
        pictured.sort(key=lambda one: -one.before.extra_flips)
        self.overview |= {"repaired": repaired, "retests": pictured[:_MOST_PICTURED]}
        self.overview["recheck"] = request.commands["recheck"].plain
        self.overview |= _gain_and_cost(repaired)
        before = repaired._before
        if before and len(before.rows) and before.data == request.data.inputs.identity():
            self.overview["changed_images"] = _changed_images(repaired, request.data, before)


def _changed_images(repaired: Repaired, data: Data, before: OriginalPredictions) -> dict[str, Any]:
    """How many held-out images the repair broke and fixed, with a few of each."""
    after = repaired.task.decide(repaired.scores_of(data, before.rows))
    was_wrong, is_wrong = (
        columns((one != before.labels) & (before.labels != UNKNOWN_CLASS)).any(1)
        for one in (before.predictions, after)
    )

    def named(labels: Tensor) -> str:
        found = as_marks(labels[None], len(repaired.classes))[0].nonzero()[:, 0]
        return joined([repaired.classes[at] for at in found]) or "no label"

    def image(at: Tensor) -> tuple[Any, ...]:
        picture = picture_of(repaired.backbone, data.inputs[int(before.rows[at])])
        return picture, *(named(one[at]) for one in (before.labels, before.predictions, after))

    kinds = {"broke": is_wrong & ~was_wrong, "fixed": was_wrong & ~is_wrong}
    return {
        kind: (int(own.sum()), len(own), list(map(image, own.nonzero()[:_MOST_PICTURED, 0])))
        for kind, own in kinds.items()
    }


def _gain_and_cost(repaired: Repaired) -> dict[str, Any]:
    """The accuracies on real images, from the largest loss to the largest gain, and the rest."""
    real = [one for one in repaired.changes if one.what.startswith("Accuracy")]
    overall = next((one for one in real if not one.what.startswith("Accuracy on")), None)
    real.sort(key=lambda one: one.after - one.before)
    has_fallen = overall is not None and overall.after < overall.before
    return {
        "accuracies": real,
        "overall": overall,
        "other_changes": [one for one in repaired.changes if one not in real],
        "repair_notes": [one for one in repaired.notes if has_fallen or "can fall" not in one],
    }
