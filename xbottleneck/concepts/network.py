"""A backbone and a head, joined into one classifier."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from xbottleneck.base import registry
from xbottleneck.base.devices import batch_size
from xbottleneck.base.errors import PluginError, UsageError, check_options
from xbottleneck.base.text import quote
from xbottleneck.concepts.heads import Bottleneck, Encoding, PredictorLike, make_predictor
from xbottleneck.concepts.places import PlaceFinder, PlacesLike, resolve_places
from xbottleneck.concepts.propagation import Propagation, propagated
from xbottleneck.concepts.results import Prediction
from xbottleneck.concepts.scaling import Scaler, bounded
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import as_batch
from xbottleneck.data.interventions import Intervention, as_corrections
from xbottleneck.data.schema import Concepts
from xbottleneck.features.cache import CacheLike, cache_root, mapped
from xbottleneck.features.extraction import extract_features, stream_maps
from xbottleneck.labelling.checks import Checks
from xbottleneck.models import Backbone
from xbottleneck.models.declaration import OWN_WEIGHTS
from xbottleneck.models.probing import evaluating, probe_input
from xbottleneck.models.task import Task
from xbottleneck.models.wrapped import WrappedModel

# The entries of `validation` that stay true after more training.
_LASTING = ("model_labelled", "ignored")


class ConceptNetwork(WrappedModel):
    """The part of a `ConceptModel` that training, metrics and explanations depend on."""

    not_weights: tuple[str, ...] = ("own_loop", "taught")
    own_loop: Tensor
    taught: Tensor
    head: Bottleneck
    scaler: Scaler
    finder: PlaceFinder | None
    concept_rates: Tensor | None
    propagation_helps: Tensor | None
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
        places: PlacesLike | None = None,
        mimic: bool = False,
        task: Task | None = None,
    ) -> None:
        super().__init__()
        self.backbone = backbone
        self.concepts = concepts
        self.classes = list(classes)
        self.classes_settled = classes_settled
        self.kind, self.task = kind, backbone.task if mimic else task or Task()
        self.places, self.mimic, self.finder = resolve_places(places, concepts), mimic, None
        self.options = _with_defaults(self._factory(), kind, options)
        self._validation: dict[str, Any] = {}
        self._fitted = False
        # `own_loop` is positive once the user's loop has trained the model. `taught` is positive
        # for each slot that a loss has reached. Both are floats, so that moving averages copy them.
        self.register_buffer("own_loop", torch.zeros_like(backbone.foreign_tensors))
        self.register_buffer("taught", self.own_loop.new_zeros(len(concepts.slots)))
        # These are None, and so are not saved, until `fit_propagation` has run.
        self.register_buffer("concept_rates", None)
        self.register_buffer("propagation_helps", None)
        self._propagates = False  # the same flag, in a form that torch.compile can branch on
        # In a tuple, so that torch does not adopt a module given as the template.
        self._predictor = (predictor,)
        if backbone.width is not None:
            self.reset_head()

    def _factory(self) -> Callable[..., Any]:
        return registry.installed().get("bottlenecks", self.kind).factory

    @property
    def predictor_template(self) -> PredictorLike | None:
        return self._predictor[0]

    @property
    def title(self) -> str:
        return self.kind if self.concepts else super().title

    @property
    def knows_training_images(self) -> bool:
        """The user's own classifier or checkpoint may have been trained on any of their images."""
        is_users = self.mimic or self.backbone.origins.weights != OWN_WEIGHTS
        # A network with one output for each of these classes was probably fine-tuned on this data.
        is_users |= self.backbone.source.class_count() == len(self.classes)
        return bool(len(self.trained_on)) and not is_users

    @property
    def originals(self) -> list[nn.Module]:
        net = self.backbone.net
        return [net if isinstance(net, WrappedModel) else self.backbone] if self.mimic else []

    @property
    def is_trained(self) -> bool:
        """Whether `fit`, a loop of the user's own or loaded weights have changed the head."""
        if self._fitted or not hasattr(self, "head"):
            return self._fitted
        return not torch.equal(self._initial, self.sample_of(self.head.parameters()))

    @staticmethod
    def sample_of(weights: Iterable[Tensor]) -> Tensor:
        return torch.cat([weight.detach().flatten()[:256] for weight in weights])

    @property
    def validation(self) -> dict[str, Any]:
        """The results of `fit`. Its scores are dropped once the user's own loop trains further."""
        if not self.own_loop > 0:
            return self._validation
        taught, span = self.taught.cpu(), self.concepts.span
        untaught = [name for name in self.concepts.names if not taught[span(name)].any()]
        lasting = {name: value for name, value in self._validation.items() if name in _LASTING}
        return lasting | {"untaught": untaught}

    @validation.setter
    def validation(self, found: dict[str, Any]) -> None:
        self._validation, untaught = found, found.get("untaught", ())
        taught = [c.name not in untaught for c in self.concepts for _ in c.slots]
        with torch.inference_mode(False):
            self.own_loop = torch.zeros_like(self.own_loop)
            self.taught = self.own_loop.new_tensor(taught) * self.is_trained

    @property
    def checks(self) -> Checks:
        """For each model-labelled concept, how it scores against a person's held-out labels."""
        saved, names = self.validation.get("checks", {}), self.validation.get("model_labelled", ())
        return Checks.from_dict({name: saved.get(name, {}) for name in names})

    def note_training(self, shape: Sequence[int], taught: Tensor | bool) -> None:
        """Record a step of the user's own loop: the input's shape, and the supervised slots."""
        self.backbone.note_training(shape)
        self.own_loop.fill_(1)
        self.taught.masked_fill_(torch.as_tensor(taught, device=self.taught.device), 1)

    def _watched(self, output: Tensor, x: Tensor, teaches: bool) -> Tensor:
        """Return the output with a hook that records any backward pass as a training step."""
        if not (self.training and output.requires_grad):
            return output
        shape = x.shape[1:]
        if torch.compiler.is_compiling():
            self.note_training(shape, teaches)
            return output
        # On a view, since the class logits depend on the tensor itself.
        output = output.view_as(output)
        output.register_hook(lambda _: self.note_training(shape, teaches))
        return output

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for part in self.children():
            part.requires_grad_(requires_grad)
        return self

    def group_matcher(self, coarse: bool = False) -> Callable[[str], float]:
        """timm's layer numbers, for layer-wise decay. The new head counts as the last layer."""
        numbers = self.backbone.source.layer_numbers(coarse)
        last = max(numbers.values(), default=math.inf)
        return lambda name: numbers.get(name.removeprefix("backbone.net."), last)

    def no_weight_decay(self) -> set[str]:
        """The weights that timm's optimisers do not decay, such as a position embedding."""
        source = self.backbone.source
        prefix = f"backbone.net.{source.core_name}".rstrip(".")
        return {f"{prefix}.{name}" for name in getattr(source.core, "no_weight_decay", set)()}

    def mark_trained(self, trained: bool) -> None:
        """Record whether the head's weights are trained, and drop older validation results."""
        self._fitted = trained
        self.register_buffer("_initial", self.sample_of(self.head.parameters()), persistent=False)
        self.validation = {}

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
        self._refuse_logits(width)
        with torch.inference_mode(False):
            place, self.finder = (self.backbone.device, self.backbone.dtype), None
            if self.places:
                x = probe_input(self.backbone.input_shape or ()).to(self.backbone.device)
                channels = self.backbone.feature_map(x).shape[1]
                self.finder = PlaceFinder(self.places, self.concepts, width, channels).to(*place)
                width = self.finder.width
            head = self._factory()(width, self.concepts, len(self.classes), **self.options)
            if not isinstance(head, Bottleneck):
                raise PluginError(
                    f"The bottleneck {quote(self.kind)} gave a {type(head).__name__}; "
                    "its factory must return an xbottleneck.Bottleneck."
                )
            if (template := self.predictor_template) is not None:
                head.predictor = make_predictor(template, head.code_width, len(self.classes))
            self.scaler = Scaler(self.finder.total_width if self.finder else width).to(*place)
            self.head = head.to(*place).train(self.training)
            self.concept_rates, self.propagation_helps, self._propagates = None, None, False
            self.mark_trained(False)

    def make_room(self, state: Mapping[str, Any], prefix: str) -> None:
        layout, scaler = self.head.layout, self.scaler
        decisions = self.task.by_decision(torch.zeros(self.num_classes)).shape
        for holder, key, shape in (
            (self, "concept_rates", (*decisions, *layout.real.shape)),
            (self, "propagation_helps", ()),
            (scaler, "scaler.whitener", (len(scaler.mean),) * 2),
        ):
            room = scaler.mean.new_zeros(shape) if prefix + key in state else None
            setattr(holder, key.rpartition(".")[2], room)
        self._propagates = bool(state.get(f"{prefix}propagation_helps", 0) > 0)

    def _refuse_logits(self, width: int) -> None:
        backbone = self.backbone
        is_like_logits = len(backbone.input_shape or ()) == 3 and width in (1, 2, self.num_classes)
        if is_like_logits and backbone.source.may_embed_logits():
            raise UsageError(
                f"The model gives {width} numbers for an image, which seem to be its logits, and "
                "its last layer cannot be found. A new head needs the features before that layer, "
                "so pass the model without it. If these are features, pass "
                'xb.declare(model, output="features").'
            )

    def encode(self, features: Tensor) -> Encoding:
        """Run the head's first half on the output of `embed`."""
        return self.encode_scaled(self.scaler(features.to(self.scaler.mean)))

    def encode_scaled(self, scaled: Tensor) -> Encoding:
        if self.finder is None:
            return self.head.encode(scaled)
        return self.head.encode_places(bounded(self.finder.blocks(scaled)), self.finder.of_slot)

    @property
    def reads_map(self) -> bool:
        return bool(self.places)

    def pool(self, embedding: Tensor, maps: Tensor) -> Tensor:
        return embedding if self.finder is None else self.finder(embedding, maps)

    def embed(self, x: Tensor) -> Tensor:
        """The backbone's B×D embeddings of a batch, followed by the features of any places."""
        if self.backbone.width is None:
            self.backbone.measure(self.backbone.accept(x).shape[1:])
            self.reset_head()
        return self.pool(*self.backbone.outputs_and_map(x)) if self.places else self.backbone(x)

    def extract(
        self, data: Data, rows: Tensor, cache: CacheLike, progress: bool, exact: bool = False
    ) -> Tensor:
        """`embed` for some rows, through the cache. The result is float32, on the CPU."""
        if self.finder is None:
            return extract_features(
                self.backbone, data, rows, cache=cache, progress=progress, exact=exact
            )
        features = mapped((len(rows), self.finder.total_width), torch.float32, cache_root(cache))
        for at, *parts in stream_maps(
            self.backbone, data, rows, False, cache=cache, progress=progress, exact=exact
        ):
            embedding, maps = (part.to(self.backbone.device) for part in parts)
            features[at] = self.finder(embedding, maps).float().cpu()
        return features

    def original_logits(
        self,
        data: Data,
        rows: Tensor,
        features: Tensor,
        cache: CacheLike,
        progress: bool,
        exact: bool,
    ) -> Tensor:
        """The mimicked classifier's N×classes logits, from the rows' features where possible."""
        if (layer := self.backbone.last_layer) is None:
            how: dict[str, Any] = {"cache": cache, "progress": progress, "exact": exact}
            return as_classes(extract_features(self.backbone, data, rows, own_logits=True, **how))
        with torch.no_grad():
            parts = features[:, : layer.in_features].split(1024)
            return torch.cat([as_classes(layer(part.to(layer.weight))) for part in parts])

    def forward(self, x: Tensor, *, with_encoding: bool = False) -> Any:
        """Class logits, B×classes.

        Args:
            with_encoding: Also return the head's `Encoding`. This is for `ConceptLoss`, which can
                reach a compiled or parallel model only by calling it.
        """
        encoding = self.encode(self.embed(x))
        logits = self.head.classify(encoding)
        return (logits, encoding) if with_encoding else self._watched(logits, x, False)

    def classify(self, features: Tensor) -> Tensor:
        """Class logits, from the backbone's B×D embeddings."""
        return self.head.classify(self.encode(features))

    def concept_logits(self, features: Tensor) -> Tensor:
        return self.encode(features).logits

    @property
    def propagates(self) -> bool:
        """Whether a correction also updates the other concepts by default."""
        return self._propagates

    def set_propagation(self, rates: Tensor, helps: bool) -> None:
        """Keep the result of `count_rates`, and say whether to use it by default."""
        self.concept_rates = rates.to(self.scaler.mean)
        self.propagation_helps, self._propagates = self.scaler.mean.new_tensor(helps), helps

    def propagation(self, propagate: bool | None = None) -> Propagation | None:
        """What propagates corrections, or None if they do not. None asks for the default."""
        if not (self.propagates if propagate is None else propagate) or not self.concepts:
            return None
        if self.concept_rates is None:
            raise UsageError(
                "This model has not learned which concepts go together, so it cannot propagate "
                "a correction. Call model.fit_propagation(data) first."
            )
        return Propagation(self.head, self.task, self.concept_rates)

    def predict(
        self, x: Any, intervene: Intervention | None = None, *, propagate: bool | None = None
    ) -> Prediction:
        """Class logits, concept probabilities and embeddings, under any interventions.

        The model runs in evaluation mode, unless it is given a tensor while gradients are on.

        Args:
            x: A preprocessed batch, or one or more paths or PIL images.
            intervene: A dict of concept name to value, or a B×k tensor with NaN for "leave alone".
            propagate: Whether a correction also updates the concepts that were not corrected. By
                default it does if `propagates` is true.
        """
        batch = as_batch(x, self.backbone)
        corrections = self.corrections(intervene, batch.shape[0] if batch.ndim else 0)
        propagation = None if corrections is None else self.propagation(propagate)
        may_train = isinstance(x, Tensor) and torch.is_grad_enabled()
        with nullcontext() if may_train else evaluating(self):
            is_whole = may_train or batch.ndim != 4
            parts = [batch] if is_whole else batch.split(batch_size(batch.shape[1:], batch.device))
            features = torch.cat([*map(self.embed, parts)])
            found = self.finish(self.encode(features), corrections, propagation)
            return Prediction(
                self._watched(found.logits, batch, False),
                self._watched(found.concepts, batch, True),
                found.embeddings,
                self._watched(found.concept_logits, batch, True),
            )

    def corrections(self, intervene: Intervention | None, batch: int) -> Tensor | None:
        if intervene is None:
            return None
        return as_corrections(self.concepts, intervene, batch).to(self.backbone.device)

    def finish(
        self,
        encoding: Encoding,
        corrections: Tensor | None = None,
        propagation: Propagation | None = None,
    ) -> Prediction:
        """Run the head's second half, which is all that a correction has to repeat."""
        updated = propagated(encoding, corrections, propagation)
        code = self.head.code(updated, corrections)
        probabilities = self.head.layout.correct(updated.logits, corrections)
        logits, embeddings = self.head.predictor(code), self.head.embeddings(code)
        return Prediction(logits, probabilities, embeddings, encoding.logits)


def as_classes(logits: Tensor) -> Tensor:
    """Class logits on the CPU. A single logit becomes that of the second of two classes."""
    logits = logits.float().cpu()
    return functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def _with_defaults(
    factory: Callable[..., Any], kind: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Check options, and fill in plain defaults so that a saved model outlives a change to them."""
    check_options(f"the {quote(kind)} head", factory, options, 3, "Training settings go to xb.fit.")
    parameters = list(inspect.signature(factory).parameters.values())[3:]
    defaults = {p.name: p.default for p in parameters if isinstance(p.default, int | float | str)}
    return {**defaults, **options}
