"""A classifier from which some patterns were removed."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from xbottleneck.backbone import saved_transforms
from xbottleneck.backbone.classifier import FrozenClassifier
from xbottleneck.backbone.onnx_export import to_onnx
from xbottleneck.backbone.probing import probe_input
from xbottleneck.backbone.wrapped import Saved
from xbottleneck.base.names import printable
from xbottleneck.base.text import percent, table_text
from xbottleneck.patterns.protocol import BareClassifier


class Change(NamedTuple):
    """One rate before and after a repair, and how many cases it rests on."""

    what: str
    before: float
    after: float
    size: int


class _Graph(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.model(x),)


class Repaired(BareClassifier):
    """What `Audit.remove` gives. Calling it gives logits, and it prints as its `changes`.

    Attributes:
        classes: The class names.
        changes: A `Change` for each thing that the repair mended or cost.
        notes: What to know before believing them.
    """

    saved_as = "repaired"

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        changes: list[Change],
        notes: list[str],
    ) -> None:
        super().__init__(classifier, classes)
        self.changes, self.notes = changes, notes
        self.eval()

    @property
    def model(self) -> nn.Module:
        """A model of the audited one's own kind, in which only the last linear layer differs."""
        return self.classifier.wrapped or self.backbone.net

    def to_dict(self) -> dict[str, Any]:
        return {**self._results(), "setup": self.setup.to_dict()}

    def _results(self) -> dict[str, Any]:
        return {"changes": [change._asdict() for change in self.changes], "notes": self.notes}

    def __repr__(self) -> str:
        rows = [
            [printable(one.what), percent(one.before), percent(one.after), f"{one.size:,}"]
            for one in self.changes
        ]
        table = table_text([["", "before", "after", "of"], *rows], {1, 2, 3})
        return "\n".join([table, "", *self.notes, str(self.setup)])

    def to_onnx(self, corrections: bool) -> bytes:
        shape, about = self.backbone.input_shape or (), {"classes": self.classes}
        preprocessing = saved_transforms.describe(self.backbone.preprocessing)
        facts = {**about, "many_labels": self.many_labels, "preprocessing": preprocessing}
        return to_onnx(_Graph(self), lambda n: {"input": probe_input(shape, n)}, ["logits"], facts)

    def config(self) -> dict[str, Any]:
        return {"model": self.saved_as, **super().config(), **self._results()}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        changes = [Change(**change) for change in config["changes"]]
        return cls(cls.saved_classifier(config, saved), config["classes"], changes, config["notes"])
