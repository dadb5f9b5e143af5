"""All that the library asks of a method's model, and the list of methods."""

from collections.abc import Mapping
from typing import Any, Protocol, Self, cast

from torch import Tensor

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.wrapped import CropFiles, Saved, WrappedModel
from xbottleneck.base.errors import UsageError
from xbottleneck.concepts.model import Classifier, ConceptModel
from xbottleneck.data.dataset import Data
from xbottleneck.debate.model import Debater
from xbottleneck.evaluation.inputs import Asked
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.patterns.model import Audit
from xbottleneck.patterns.repaired import Repaired
from xbottleneck.training.history import History
from xbottleneck.training.settings import Settings


class Model(Protocol):
    """A `WrappedModel` that can be fitted, measured, saved, exported and shown."""

    classes: list[str]
    trained_on: Tensor
    saved_as: str

    @property
    def decider(self) -> WrappedModel: ...

    @property
    def backbone(self) -> Backbone: ...

    @property
    def settings_type(self) -> type[Settings]:
        """What `fit` makes of its keywords."""

    @property
    def trial_type(self) -> type[BaseTrial]:
        """What `evaluate` hands to metrics."""

    def require_trained(self, verb: str) -> None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> Any: ...

    def train_on(self, data: Data, settings: Any) -> History:
        """Train in place, with an instance of `settings_type`."""

    def explain_with(self, image: Any, asked: Asked) -> Any:
        """For the command line: a result that prints, and has ``plot`` and ``to_dict``.

        For a list or a folder it is `Explanations`.
        """

    def section(self, request: ReportRequest) -> Section:
        """Its part of a report."""

    def to_onnx(self, corrections: bool) -> bytes:
        """An ONNX file's content, or a `UsageError` if the method has no such form."""

    def config(self) -> dict[str, Any]:
        """Its part of ``config.json``. The item ``"model"`` is its key in `METHODS`."""

    def extra_tensors(self) -> dict[str, Tensor]: ...

    def crops(self, most: int | None) -> CropFiles: ...

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]: ...

    def unsaved(self) -> list[str]:
        """A warning for each thing that the user will have to pass to `load` again."""

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        """A model of the saved shape, which is still to be given its weights."""

    def restore(self, config: dict[str, Any]) -> None:
        """Take the rest of the saved state, once the weights are in place."""


METHODS: dict[str, type[Model]] = {
    method.saved_as: method for method in (ConceptModel, Classifier, Debater, Audit, Repaired)
}


def require_model(model: object) -> Model:
    if not isinstance(model, WrappedModel):
        raise UsageError(
            "model must come from one of the xb.wrap_ functions, such as xb.wrap_with_cem, "
            f"or from xb.load; got {type(model).__name__}."
        )
    return cast(Model, model)
