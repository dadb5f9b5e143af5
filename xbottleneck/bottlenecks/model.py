"""A backbone and a head, joined into one classifier."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck import registry
from xbottleneck.backbone import Backbone
from xbottleneck.bottlenecks.cbm import Plain
from xbottleneck.bottlenecks.explaining import explain_image
from xbottleneck.bottlenecks.predictors import PredictorLike, make_predictor
from xbottleneck.bottlenecks.scaler import Scaler
from xbottleneck.choices import ChoiceLike
from xbottleneck.concepts import Concepts
from xbottleneck.concepts.corrections import Intervention, as_corrections
from xbottleneck.data.inputs import as_batch
from xbottleneck.errors import PluginError, UsageError
from xbottleneck.names import quote, quote_all, suggest
from xbottleneck.protocols import Bottleneck, Encoding
from xbottleneck.results import Explanation, Prediction


class ConceptModel(nn.Module):
    """A classifier that predicts through concepts. Make one with `wrap_with_cem` or `load`.

    Attributes:
        concepts: Its concepts; ``concepts.slots`` names the k columns.
        classes: The class names.
        kind: The name that its head is registered under.
        backbone: A copy of the wrapped model.
        head: The `Bottleneck`.
        validation: Accuracy and each concept's accuracy on the validation split of the last `fit`.
    """

    head: Bottleneck
    scaler: Scaler
    _initial: Tensor

    def __init__(
        self,
        backbone: Backbone,
        concepts: Concepts,
        classes: Sequence[str],
        kind: str,
        options: Mapping[str, Any],
        predictor: PredictorLike | None = None,
        classes_settled: bool = True,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.concepts = concepts
        self.classes = list(classes)
        self.classes_settled = classes_settled
        self.kind = kind
        self.options = _with_defaults(self._factory(), kind, options)
        self.validation: dict[str, Any] = {}
        self._fitted = False
        # In a tuple, so that torch does not adopt a module given as the template.
        self._predictor = (predictor,)
        if backbone.width is not None:
            self.reset_head()
        self.eval()

    def _factory(self) -> Callable[..., Any]:
        return registry.installed().get("bottlenecks", self.kind).factory

    @property
    def predictor_template(self) -> PredictorLike | None:
        return self._predictor[0]

    @property
    def num_classes(self) -> int:
        return len(self.classes)

    @property
    def is_trained(self) -> bool:
        """Whether `fit`, a loop of the user's own or loaded weights have changed the head."""
        if self._fitted or not hasattr(self, "head"):
            return self._fitted
        return not torch.equal(self._initial, self._sample_weights())

    def _sample_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten()[:256] for weight in self.head.parameters()])

    def mark_trained(self, trained: bool) -> None:
        """Say whether the head's present weights are trained; older validation figures lapse."""
        self._fitted, self.validation = trained, {}
        self.register_buffer("_initial", self._sample_weights(), persistent=False)

    def require_trained(self, verb: str) -> None:
        if not self.is_trained:
            raise UsageError(
                f"The head is untrained, so there is nothing to {verb} yet. "
                "Train it first: xb.fit(model, data)."
            )

    def reset_head(self) -> None:
        """Build a new, untrained head for the present concepts and classes."""
        width = self.backbone.width
        assert width is not None
        with torch.inference_mode(False):
            head = self._factory()(width, self.concepts, len(self.classes), **self.options)
            if not isinstance(head, Bottleneck):
                raise PluginError(
                    f"The bottleneck {quote(self.kind)} gave a {type(head).__name__}; "
                    "its factory must return an xbottleneck.Bottleneck."
                )
            if (template := self.predictor_template) is not None:
                head.predictor = make_predictor(template, head.code_width, len(self.classes))
            place = (self.backbone.device, self.backbone.dtype)
            self.scaler = Scaler(width).to(*place)
            self.head = head.to(*place).train(self.training)
            self.mark_trained(False)

    def encode(self, features: Tensor) -> Encoding:
        """The head's first half, on B×D embeddings from the backbone."""
        return self.head.encode(self.scaler(features.to(self.scaler.mean)))

    def embed(self, x: Tensor) -> Tensor:
        """The backbone's B×D embeddings of a batch."""
        features = self.backbone(x)
        if self.backbone.width is None:
            self.backbone.measure(x.shape[1:])
            self.reset_head()
        return features

    def forward(self, x: Tensor) -> Tensor:
        """Class logits, B×classes."""
        return self.classify(self.embed(x))

    def classify(self, features: Tensor) -> Tensor:
        """Class logits, from the backbone's B×D embeddings."""
        encoding = self.encode(features)
        return self.head.classify(encoding)

    def predict(self, x: Any, intervene: Intervention | None = None) -> Prediction:
        """Class logits, concept probabilities and embeddings, with any corrections in force.

        Args:
            x: A preprocessed batch, or one or more paths or PIL images.
            intervene: A dict of concept name to value, or a B×k tensor with NaN for "leave alone".
        """
        batch = as_batch(x, self.backbone)
        corrections = self.corrections(intervene, batch.shape[0] if batch.ndim else 0)
        return self.finish(self.encode(self.embed(batch)), corrections)

    def corrections(self, intervene: Intervention | None, batch: int) -> Tensor | None:
        if intervene is None:
            return None
        return as_corrections(self.concepts, intervene, batch).to(self.backbone.device)

    def finish(self, encoding: Encoding, corrections: Tensor | None = None) -> Prediction:
        """The head's second half, which is all that a correction has to repeat."""
        code = self.head.code(encoding, corrections)
        probabilities = self.head.layout.correct(encoding.logits, corrections)
        return Prediction(self.head.predictor(code), probabilities, self.head.embeddings(code))

    def explain(
        self,
        image: Any,
        intervene: Intervention | None = None,
        *,
        maps: bool = True,
        policy: ChoiceLike | None = "expected_change",
        by: str = "group",
    ) -> Explanation:
        """Why one image gets its class: each concept's value, contribution and heat map.

        Args:
            image: A path, a PIL image, or one preprocessed tensor.
            intervene: Corrections, as for `predict`.
            maps: False to skip the heat maps, which take a backward pass for each concept.
            policy: What chooses the next question, from ``xb.available("policies")``. None skips
                that, and the search for a correction that would change the class.
            by: Whether that question is about a ``"group"`` or a ``"concept"``.
        """
        self.require_trained("explain")
        return explain_image(self, image, intervene, maps, policy, by)


class Classifier(ConceptModel):
    """A linear head on a backbone, with no concepts. Make one with `wrap_classifier`."""

    def __init__(
        self, backbone: Backbone, classes: Sequence[str], classes_settled: bool = True
    ) -> None:
        super().__init__(backbone, Concepts(), classes, "plain", {}, None, classes_settled)

    def _factory(self) -> Callable[..., Any]:
        return Plain


def require_model(model: object) -> ConceptModel:
    if not isinstance(model, ConceptModel):
        raise UsageError(
            "model must come from one of the xb.wrap_ functions, such as xb.wrap_with_cem, "
            f"or from xb.load; got {type(model).__name__}."
        )
    return model


def _with_defaults(
    factory: Callable[..., Any], kind: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Check options, and fill in plain defaults so that a saved model outlives a change to them."""
    parameters = list(inspect.signature(factory).parameters.values())[3:]
    named = {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters):
        for name in (name for name in options if name not in named):
            raise UsageError(
                f"The {quote(kind)} head has no option {quote(name)}; its options are: "
                f"{quote_all(named)}.{suggest(name, list(named))} Training settings go to xb.fit."
            )
    for name in (n for n, default in named.items() if default is inspect.Parameter.empty):
        if name not in options:
            raise UsageError(f"The {quote(kind)} head needs the option {quote(name)}.")
    defaults = {n: value for n, value in named.items() if isinstance(value, int | float | str)}
    return {**defaults, **options}
