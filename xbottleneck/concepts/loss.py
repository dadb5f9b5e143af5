"""`ConceptLoss`: the training loss of a concept model, for `fit` and for the user's own loop."""

import functools
import inspect
import math
from typing import Any

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor, nn

from xbottleneck.base.errors import DataError, UsageError, blaming, check_choice, check_number
from xbottleneck.base.quiet import quiet_fitting
from xbottleneck.base.seeding import per_process_seed
from xbottleneck.base.text import quote, shape_text
from xbottleneck.concepts.heads import Bottleneck, Encoding
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.interventions import find_impossible
from xbottleneck.data.schema import SlotLayout
from xbottleneck.models.task import UNKNOWN_CLASS, columns
from xbottleneck.models.wrapped import WrappedModel

BALANCES = ("none", "values", "ratio")
RECIPES = ("default", "published")
Rate = float | tuple[float, float]
_ALL = slice(None)
_TERMS = ("classes", "concepts", "swap", "head")
_MOST_ROWS = 20_000
_MOST_FROM_BATCHES = 8192
# A class is allowed in full if the concepts make it this likely, relative to the likeliest class.
_LIKELY_ENOUGH = 0.1
# The bias of a class that has no example. It is finite so that a moving average can take it.
_UNSEEN = -1e4


class ConceptLoss(nn.Module):
    """Class cross-entropy, plus ``concept_weight`` times the concepts' mean cross-entropy.

    For a multi-label model, the class term is the mean of the labels' binary cross-entropies.

    A CEM has a third term, weighted by ``swap``: the loss of each sample under the concepts of
    another sample in the batch. It teaches the model to follow corrections that contradict the
    image.

    Call it as ``loss(x, labels, concepts)``. It runs the model and returns a scalar. Labels of -1
    and concepts of NaN are unknown, and are left out of each term and of RandInt. Labels and
    concepts may be probabilities, as with mixup.

    Attributes:
        terms: The last call's ``"classes"``, ``"concepts"``, ``"swap"`` and ``"head"``, detached.
            Each includes its weight, so they sum to the loss.

    Args:
        model: The model to train. It may be compiled, or inside DistributedDataParallel.
        concept_weight: By default the head's own: 5, or 0 for the no-concepts control.
        randint: The probability of a random intervention in training mode, in which the class
            predictor sees a concept's true value. Given a range, each sample draws its own
            probability. By default (0, 1) for a CEM, else 0.
        swap: The weight of the swap term. By default 1 for a CEM, else 0.
        recipe: ``"published"`` uses the paper's defaults: RandInt at 0.25 for a CEM, and no swap.
        balance: ``"none"``, ``"values"`` or ``"ratio"``. ``"values"`` weights each value of a
            concept by the inverse square root of its frequency. ``"ratio"`` scales each binary
            concept's whole loss by its negatives over its positives.
        training_concepts: The N×k training concepts, whose values ``balance`` counts.
        training_labels: The N training classes. With ``training_concepts``, they tell the swap
            term which classes a set of concepts allows. Otherwise it learns that from the batches.
    """

    _weights: Tensor
    # `fit` may draw RandInt's rate as a power of a uniform draw, which favours few interventions.
    # It may also save time by taking the swap term on every so many rows.
    randint_power, swap_stride = 1, 1

    def __init__(
        self,
        model: nn.Module,
        *,
        concept_weight: float | None = None,
        randint: Rate | None = None,
        swap: float | None = None,
        recipe: str = "default",
        balance: str = "none",
        training_concepts: Tensor | None = None,
        training_labels: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.model, model = model, _network_in(model)
        # In a tuple, so that torch does not hold it a second time.
        self._network = (model,)
        if not hasattr(model, "head"):
            raise UsageError(
                "This module's input shape is not known yet. Call model(x) once first."
            )
        weight = model.head.default_concept_weight if concept_weight is None else concept_weight
        self.concept_weight = check_number("concept_weight", weight)
        rate, swap_weight = model.head.default_randint, model.head.default_swap
        if check_choice("recipe", recipe, RECIPES) == "published":
            rate, swap_weight = 0.25 if rate else 0.0, 0.0
        self.randint = _checked_rate(rate if randint is None else randint)
        self.swap = check_number("swap", swap_weight if swap is None else swap)
        self.swap = self.swap if model.concepts else 0.0
        options = model.task.options(model.classes)
        sizes = len(model.concepts.slots), len(options), len(options[0])
        is_given = training_concepts is not None and training_labels is not None
        self.allowed = AllowedClasses(*sizes, from_batches=bool(self.swap) and not is_given)
        if training_concepts is not None:
            training_concepts = self._checked_concepts(training_concepts, len(training_concepts))
        if self.swap and training_concepts is not None and training_labels is not None:
            self.allowed.fit(training_concepts.cpu(), training_labels.cpu())
        self.allowed.to(model.backbone.device)
        if check_choice("balance", balance, BALANCES) != "none" and training_concepts is None:
            raise UsageError(f"balance={balance!r} needs training_concepts, to count the values.")
        weights = _balance_weights(model.head.layout, balance, training_concepts)
        self.register_buffer("_weights", weights, persistent=False)
        self.terms: dict[str, Tensor] = {}
        self._trains_in_eval = False
        self.register_state_dict_post_hook(_hold_weights_once)

    @property
    def network(self) -> ConceptNetwork:
        """The model, out of any compiled or parallel wrapper."""
        return self._network[0]

    def forward(self, x: Tensor, labels: Tensor, concepts: Tensor | None = None) -> Tensor:
        # Call the wrapper, since it compiles the pass or synchronises the gradients.
        _, encoding = self.model(x, with_encoding=True)
        return self._total(encoding, labels, concepts, x.shape[1:])

    # Checks of labels and a regression cannot be compiled. They cost little beside a backbone.
    @torch.compiler.disable
    def _total(
        self, encoding: Encoding, labels: Tensor, concepts: Tensor | None, shape: torch.Size
    ) -> Tensor:
        network, (count, _), device = self.network, encoding.logits.shape, encoding.logits.device
        concepts = self._checked_concepts(concepts, count).to(device)
        targets, labels = (one.to(device) for one in self._checked_labels(labels, count))
        is_training = network.training or (self._trains_in_eval and torch.is_grad_enabled())
        terms: dict[str, Tensor | float] = dict.fromkeys(_TERMS, 0.0)
        terms["concepts"] = self.concept_weight * self.concept_term(encoding, concepts)
        if is_training and torch.is_grad_enabled():
            self.allowed.learn(concepts, labels)
        corrections = self.draw_corrections(concepts) if is_training else None
        terms["classes"] = self.class_term(encoding, targets, corrections)
        if is_training:
            terms["head"] = self.head_term(encoding, labels, concepts)
            terms["swap"] = self.swap_term(encoding, labels, concepts)
        values = torch.stack([torch.as_tensor(one).float().to(device) for one in terms.values()])
        self.terms, total = dict(zip(terms, values.detach(), strict=True)), values.sum()
        if total.requires_grad:
            taught = ~concepts.isnan().all(0) & (self.concept_weight > 0)
            total.register_hook(functools.partial(self._note_step, shape, taught))
        return total

    def _note_step(self, shape: torch.Size, taught: Tensor, gradient: Tensor) -> None:
        """Record a backward pass. A loop that trains in evaluation mode still needs RandInt."""
        self._trains_in_eval = not self.network.training
        self.network.note_training(shape, taught)

    def _checked_concepts(self, given: Tensor | None, count: int) -> Tensor:
        schema = self.network.concepts
        wanted = (count, len(schema.slots))
        if given is None:
            return torch.full(wanted, torch.nan)
        if not isinstance(given, Tensor) or given.shape != wanted:
            raise DataError(
                f"The loss needs {shape_text(wanted)} concepts, with a column for each of "
                f"model.concepts.slots; got {_text(given)}."
            )
        if problem := find_impossible(schema, given.detach().float().cpu()):
            raise DataError(f"The loss's concepts, {problem}")
        return given.float()

    def _checked_labels(self, given: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The targets, which may be probabilities, and the nearest hard labels."""
        network, classes = self.network, self.network.num_classes
        wanted = network.task.unknown(count, classes).shape
        if not isinstance(given, Tensor) or given.shape not in (wanted, (count, classes)):
            raise DataError(
                f"The loss needs {shape_text(wanted)} labels; got {_text(given)}. The model has "
                f"{classes} classes: wrap it with classes= if that is wrong."
            )
        values = given.detach().float().cpu()
        is_valid = (values == UNKNOWN_CLASS) | ((values >= 0) & (values <= 1))
        if given.ndim == 1:
            is_valid = (values == values.round()) & (values >= UNKNOWN_CLASS) & (values < classes)
        if not is_valid.all():
            raise DataError(
                f"There is a label {float(values[~is_valid][0]):g}, but the model has {classes} "
                "classes. A label is a class's index, a row of probabilities, or -1 if it is "
                "unknown. If there are more classes, wrap with classes=data.classes."
            )
        if given.ndim == 1:
            return given.long(), given.long()
        return given.float(), network.task.harden(given.detach().float())

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Accept missing parts: the model may be stored elsewhere, and old states have only it."""
        for name, part in self.named_children():
            if not any(key.startswith(f"{prefix}{name}.") for key in state):
                part.state_dict(destination=state, prefix=f"{prefix}{name}.")
        super()._load_from_state_dict(state, prefix, *rest)

    def draw_corrections(self, concepts: Tensor) -> Tensor | None:
        """RandInt: keep a random subset of each sample's true concepts, and set the rest to NaN."""
        if not self.randint:
            return None
        layout, rate = self.network.head.layout, self.randint
        drawn = torch.empty(len(concepts), 1, device=concepts.device)
        chance = drawn.uniform_(*rate) if isinstance(rate, tuple) else rate
        chance = chance**self.randint_power
        chosen = torch.rand(len(concepts), len(layout.real), device=concepts.device) < chance
        return concepts.masked_fill(~chosen[:, layout.owner], torch.nan)

    # Each term takes the labels of the whole batch, and the encoding of this process's `own` rows.
    # It returns those rows' part of the loss, so the parts of all processes sum to the whole.

    def swap_term(
        self, encoding: Encoding, labels: Tensor, concepts: Tensor, own: slice = _ALL
    ) -> Tensor | float:
        """The weighted negative log-probability of the classes that a donor's concepts allow."""
        if not self.swap:
            return 0.0
        donors = torch.randperm(len(labels), device=labels.device)[own]
        if (stride := self.swap_stride) > 1:
            some = slice(-(own.start or 0) % stride, None, stride)
            encoding = Encoding(*(None if part is None else part[some] for part in encoding))  # type: ignore[arg-type]
            donors = donors[some]
        given = concepts[donors]
        logits = self.network.task.by_decision(self.network.head.classify(encoding, given).float())
        allowed = self.allowed(given, labels[donors])
        losses = -(logits.log_softmax(2) + allowed).logsumexp(2).mean(1)
        # Where a donor's concepts are unknown, the sample keeps its own, and with them its class.
        weights = (~given.isnan()).float().mean(1).square()
        return self.swap * ((losses * weights).sum() / math.ceil(len(labels) / stride))

    def head_term(
        self, encoding: Encoding, labels: Tensor, concepts: Tensor, own: slice = _ALL
    ) -> Tensor | float:
        if type(self.network.head).loss is Bottleneck.loss:
            return 0.0  # return early, so that no seed is drawn
        with per_process_seed(), blaming(f"The bottleneck {quote(self.network.kind)}"):
            total = self.network.head.loss(encoding, labels[own], concepts[own], self.network.task)
        return 0.0 if total is None else total / len(labels)

    def class_term(
        self, encoding: Encoding, labels: Tensor, corrections: Tensor | None, own: slice = _ALL
    ) -> Tensor:
        task, given = self.network.task, None if corrections is None else corrections[own]
        logits = self.network.head.classify(encoding, given).float()
        return task.loss(logits, labels[own]) / task.count_known(labels).clamp(min=1)

    def concept_term(self, encoding: Encoding, concepts: Tensor, own: slice = _ALL) -> Tensor:
        layout = self.network.head.layout
        targets = layout.grid(concepts)
        known = ~targets.isnan().any(-1, keepdim=True)
        weighted = torch.where(known, targets, 0.0)[own] * self._weights.to(targets.device)
        total = -(weighted * layout.log_grid(encoding.logits.float())).sum()
        return total / known.sum().clamp(min=1)


class AllowedClasses(nn.Module):
    """Logistic regression from true concepts to classes, for each of the task's D decisions.

    Demanding the donor's class is correct only if the concepts determine the class. So the swap
    term accepts any class that the donor's concepts allow, and lets the image choose among them. If
    the concepts say nothing about the class, every class is allowed and the term is zero.

    The model is linear because, for one image, so is a head with a linear class layer. Its whole
    state is in buffers of a fixed size, so that a run can be resumed from its ``state_dict``.

    Args:
        from_batches: Whether to keep examples for `learn`.
    """

    usual: Tensor
    weight: Tensor
    bias: Tensor
    concepts: Tensor
    labels: Tensor
    counts: Tensor

    def __init__(self, n_slots: int, decisions: int, options: int, from_batches: bool) -> None:
        super().__init__()
        room = _MOST_FROM_BATCHES * from_batches
        self.register_buffer("usual", torch.zeros(n_slots))
        self.register_buffer("weight", torch.zeros(decisions, options, n_slots))
        self.register_buffer("bias", torch.zeros(decisions, options))
        self.register_buffer("concepts", torch.zeros(room, n_slots))
        self.register_buffer("labels", torch.zeros(room, decisions, dtype=torch.int32))
        # The number of stored examples, and that number at the last fit.
        self.register_buffer("counts", torch.zeros(2, dtype=torch.long))

    def learn(self, concepts: Tensor, labels: Tensor) -> None:
        """Keep a batch while there is room, and fit again whenever the examples have doubled."""
        count, fitted_on = self.counts.tolist()
        new = _labelled(labels)[: len(self.labels) - count]
        if not len(new):
            return
        end = count + len(new)
        self.concepts[count:end].copy_(concepts[new])
        self.labels[count:end].copy_(columns(labels)[new])
        self.counts[0] = end
        if end > 2 * fitted_on or end == len(self.labels):
            self.counts[1] = end
            self.fit(self.concepts[:end], self.labels[:end])

    def fit(self, concepts: Tensor, labels: Tensor) -> None:
        known = _labelled(labels)
        known = known[:: max(1, math.ceil(len(known) / _MOST_ROWS))]
        concepts, labels = concepts[known].float().cpu(), columns(labels)[known].long().cpu()
        self.usual.copy_(concepts.nanmean(0).nan_to_num(0.5))
        centred = self._centred(concepts)
        for at, column in enumerate(labels.T):
            self._fit(at, centred[column != UNKNOWN_CLASS], column[column != UNKNOWN_CLASS])

    def _fit(self, decision: int, centred: Tensor, labels: Tensor) -> None:
        if len(classes := labels.unique()) < 2:
            return
        with quiet_fitting():
            fitted = LogisticRegression(C=10, max_iter=200).fit(centred.numpy(), labels.numpy())
        weight, bias = torch.zeros(self.weight.shape[1:]), torch.full(self.bias.shape[1:], _UNSEEN)
        # With two classes there is one row, for the second class against the first.
        rows = classes[-len(fitted.coef_) :]
        weight[rows], bias[classes] = torch.from_numpy(fitted.coef_).float(), 0.0
        bias[rows] = torch.from_numpy(fitted.intercept_).float()
        self.weight[decision].copy_(weight)
        self.bias[decision].copy_(bias)

    def _centred(self, concepts: Tensor) -> Tensor:
        return (concepts - self.usual.to(concepts)).nan_to_num(0.0)

    def forward(self, concepts: Tensor, labels: Tensor) -> Tensor:
        """B×D×K log-weights, which are 0 for a fully allowed option, such as the sample's own."""
        logits = self._centred(concepts) @ self.weight.flatten(0, 1).to(concepts).T
        logits = logits.unflatten(1, self.bias.shape) + self.bias.to(concepts)
        allowed = (logits - logits.amax(2, keepdim=True) - math.log(_LIKELY_ENOUGH)).clamp(-30, 0)
        own = torch.arange(logits.shape[2], device=labels.device) == columns(labels)[..., None]
        return allowed.masked_fill(own, 0.0)


def _labelled(labels: Tensor) -> Tensor:
    return (columns(labels) != UNKNOWN_CLASS).any(1).nonzero().flatten()


def _network_in(model: object) -> ConceptNetwork:
    """The model itself, or the one inside a wrapper that forwards all of its arguments."""
    if isinstance(model, nn.Module):
        kinds = {one.kind for one in inspect.signature(model.forward).parameters.values()}
        if inspect.Parameter.VAR_KEYWORD in kinds:
            model = next((one for one in model.modules() if isinstance(one, WrappedModel)), model)
    if not isinstance(model, ConceptNetwork):
        raise UsageError(
            "model must come from one of the xb.wrap_ functions for concept models and plain "
            f"classifiers, such as xb.wrap_with_cem; got {type(model).__name__}."
        )
    return model


def _hold_weights_once(loss: ConceptLoss, state: dict[str, Any], prefix: str, about: Any) -> None:
    """Leave the model out of a ``state_dict`` that has it already under another name."""
    own = [key for key in state if key.startswith(f"{prefix}model.")]
    place = next(loss.network.head.parameters()).data_ptr()
    others = (value for key, value in state.items() if not key.startswith(f"{prefix}model."))
    if any(isinstance(one, Tensor) and one.data_ptr() == place for one in others):
        for key in own:
            del state[key]


def _text(given: object) -> str:
    return shape_text(given.shape) if isinstance(given, Tensor) else f"a {type(given).__name__}"


def _checked_rate(rate: object) -> Rate:
    if not isinstance(rate, tuple | list):
        return check_number("randint", rate, 0, 1)
    ends = sorted(check_number("randint", end, 0, 1) for end in rate)
    if len(ends) != 2:
        raise UsageError(f"randint must be a chance, or the two ends of a range; got {rate!r}.")
    return ends[0], ends[1]


def _balance_weights(layout: SlotLayout, balance: str, concepts: Tensor | None) -> Tensor:
    """A weight for each value of each concept, n×v."""
    if balance == "none" or concepts is None:
        return layout.real.float()
    counts = layout.grid(concepts.to(layout.real.device).float()).nansum(0)
    if balance == "values":
        weights = counts.clamp(min=1).rsqrt()
        scale = counts.sum(1, keepdim=True) / (counts * weights).sum(1, keepdim=True)
        return weights * scale.nan_to_num(1.0) * layout.real
    # A constant concept would get a weight of zero or infinity.
    is_binary = layout.total(layout.exclusive.float()[None])[0] == 0
    varies = is_binary & (counts[:, 0] > 0) & (counts[:, 1] > 0)
    return torch.where(varies, counts[:, 0] / counts[:, 1], 1.0)[:, None] * layout.real
