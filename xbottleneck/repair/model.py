"""A repaired classifier, with the verdict on its repair."""

from collections.abc import Sequence
from typing import Any, Self

from torch import Tensor, nn

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import percent, printable, table_text
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.models import saved_transforms
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.onnx_export import to_onnx
from xbottleneck.models.probing import probe_input
from xbottleneck.models.wrapped import Saved
from xbottleneck.repair.report import RepairSection
from xbottleneck.repair.verdict import Change, RepairVerdict, Retest


class _LogitsGraph(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.model(x),)


class Repaired(BareClassifier):
    """What `Audit.remove` gives. Calling it gives logits, and it prints as its verdict.

    Attributes:
        classes: The class names.
        verdict: ``"mended"``, ``"partly"``, ``"no better"`` or ``"cannot tell"``.
        reason: Why, in sentences, and what data would settle it.
        is_worse: Whether it is surely worse. It is then saved only after `accept`.
        changes: A `Change` for each thing that the repair mended or cost.
        notes: What to know before believing them.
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
    ) -> None:
        super().__init__(classifier, classes)
        self.verdict, self.reason, self.is_worse = verdict
        self.changes, self.notes, self._is_accepted = changes, notes, False
        self.retests = retests
        self.eval()

    @property
    def model(self) -> nn.Module:
        """A model of the audited one's own kind, with the new weights."""
        return self.classifier.wrapped or self.backbone.net

    def accept(self) -> Self:
        """Let it be saved and exported although it is worse."""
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
        first = printable(f"{self.verdict.capitalize()}. {self.reason}")
        return "\n".join([first, "", *table, *map(printable, self.notes), str(self.setup)])

    def section(self, request: ReportRequest) -> Section:
        return RepairSection(request, self)

    def to_onnx(self, corrections: bool) -> bytes:
        self.require_accepted()
        shape, about = self.backbone.input_shape or (), {"classes": self.classes}
        preprocessing = saved_transforms.for_export(self.backbone)
        facts = {**about, "many_labels": self.many_labels, "preprocessing": preprocessing}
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
