"""The interface that every explanation method implements, and the list of methods.

Some members are optional. `fit` needs ``train_on(data, settings)`` and ``settings_type``. `export`
needs ``to_onnx(corrections)``. The ``explain`` command needs ``explain_with(image, asked)``.
"""

from typing import Any, Protocol, Self

from torch import Tensor

from xbottleneck.auditing.audit import Audit
from xbottleneck.base.errors import UsageError
from xbottleneck.concepts.model import Classifier, ConceptModel
from xbottleneck.debate.model import Debater
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.models.wrapped import CropFiles, Saveable, Saved
from xbottleneck.repair.model import Repaired


class Method(Protocol):
    """A `Saveable` that can be shown in a report. Its ``network`` has a ``trial_type``."""

    saved_as: str

    @property
    def network(self) -> Any: ...

    def section(self, request: ReportRequest) -> Section: ...

    def config(self) -> dict[str, Any]:
        """The method's part of ``config.json``. The item ``"model"`` is its key in `METHODS`."""

    def extra_tensors(self) -> dict[str, Tensor]: ...

    def crops(self, most: int | None) -> CropFiles: ...

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]: ...

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        """Build a model of the saved shape. The caller loads its weights."""


METHODS: dict[str, type[Method]] = {
    method.saved_as: method for method in (ConceptModel, Classifier, Debater, Audit, Repaired)
}

# What to tell the user about a model that lacks an optional member.
_WITHOUT = {
    "train_on": "has nothing to fit. Wrap it first, as in xb.wrap_with_debate.",
    "to_onnx": "cannot be exported. Export the model that it was made from, or a repaired one.",
    "explain_with": "has no explanations of single images. Fit a debate on it first: "
    "xbottleneck debate MODEL FOLDER --out DEBATE.",
}


def require_model(model: Any, with_member: str | None = None) -> Any:
    if not isinstance(model, Saveable):
        raise UsageError(
            "model must come from one of the xb.wrap_ functions, such as xb.wrap_with_cem, "
            f"or from xb.load; got {type(model).__name__}."
        )
    if with_member and not hasattr(model, with_member):
        raise UsageError(f"This {type(model).__name__} {_WITHOUT[with_member]}")
    return model
