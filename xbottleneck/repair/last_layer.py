"""Refitting a classifier's last layer, whatever its kind.

The last layer is the last matrix of weights that the model uses. Every later operation is recorded,
and replayed on cached features. So a 1×1 convolution, a cosine head and a log-softmax need no
special code.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from xbottleneck.base.errors import UsageError
from xbottleneck.base.seeding import seeded
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import probe_input, same_output
from xbottleneck.patterns.cells import CellReader

# L2 penalties on the distance from the model's own weights. Held-out swaps choose among them.
_PENALTIES = (1000.0, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0)
# The other classes have nothing to unlearn, and swapped images would only blur what they know.
_OTHERS_MOVE = 0.25
_MOST_STEPS, _FOLDS = 100, 5
# A weight that may only fall does so by the square of its step. That has no gradient at zero, so
# the step starts here.
_FIRST_ROOT = 0.1


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor among a recorded call's arguments."""

    number: int


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    result: _Slot


def _tensors(arguments: Any) -> list[Tensor]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return [one for one in found if isinstance(one, Tensor)]


def _filled(arguments: Any, known: dict[int, Tensor]) -> Any:
    return map_aggregate(arguments, lambda a: known[a.number] if isinstance(a, _Slot) else a)


def _single(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() else x


def _by_class(values: Tensor, weight: Tensor) -> Tensor:
    """A value for each class, along the weight's axis of classes; ones if it has none."""
    axes = [len(values) if size == len(values) else 1 for size in weight.shape]
    if math.prod(axes) != len(values):
        return weight.new_ones(())
    return values.view(axes).to(weight)


class _Recorder(TorchFunctionMode):
    """Records the calls whose results depend on some weights.

    Attributes:
        output: The slot of the model's scores, once it is known.
        given: By slot, the other tensors that those calls took, as they were then.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.output = -1
        self.given: dict[int, Tensor] = {}
        # Each tensor is held, so that no other takes its id.
        self.seen: list[Tensor] = list(weights)
        self.slots = {id(one): at for at, one in enumerate(self.seen)}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        both = arguments, dict(options or {})
        result = function(*both[0], **both[1])
        if isinstance(result, Tensor) and any(id(one) in self.slots for one in _tensors(both)):
            slots = map_aggregate(both, self._slot)
            self.calls.append(_Call(function, slots, _Slot(len(self.seen))))
            self.slots[id(result)] = len(self.seen)
            self.seen.append(result)
        return result

    def _slot(self, argument: Any) -> Any:
        if not isinstance(argument, Tensor):
            return argument
        if id(argument) not in self.slots:
            self.given[len(self.seen)] = argument.detach().clone()
            self.seen.append(argument)
        return _Slot(self.slots.get(id(argument), len(self.seen) - 1))


class _LastMatrix(TorchFunctionMode):
    """Finds the last matrix that is used, and the vectors that are used with it or after it."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._known = set(map(id, weights))
        self.found: dict[int, Tensor] = {}

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        result = function(*arguments, **(options or {}))
        if isinstance(result, Tensor):
            given = _tensors((arguments, dict(options or {})))
            used = sorted((w for w in given if id(w) in self._known), key=lambda w: -w.numel())
            if used and used[0].numel() > used[0].shape[:1].numel():
                self.found = {}
            self.found |= {id(one): one for one in used}
        return result


class LastLayer:
    """A classifier's last layer. It is found by running the model, so it may be in any module.

    Args:
        reader: Gives the input's shape, the batch size and the precision.

    Attributes:
        weights: The model's own weight matrix, and any bias.
    """

    def __init__(self, classifier: FrozenClassifier, reader: CellReader) -> None:
        self._classifier, self._reader = classifier, reader
        x = probe_input(reader.shape, 3).to(reader.backbone.device)
        with torch.no_grad():
            with _LastMatrix(classifier.parameters()) as last:
                expected = classifier(x).float()
            found = list(last.found.values())
            biases = [one for one in found[1:] if one.ndim == 1 and len(one) in found[0].shape]
            self.weights: list[Tensor] = found[:1] + biases[-1:]
            self._alone, together = self._record(x[:1]), self._record(x)
            self._inputs = [
                slot
                for slot, one in self._alone.given.items()
                if one.shape != together.given.get(slot, one).shape
            ]
            # A map is pooled first, where that gives the same logits.
            for self._pools in (True, False):
                if self._inputs and self._gives(x, expected):
                    return
        raise UsageError(
            "The last layer of this model cannot be run apart from the rest, as in TorchScript. "
            "Pass finetune=True, to train all its layers."
        )

    def _gives(self, x: Tensor, expected: Tensor) -> bool:
        try:
            return same_output(self.scores(self.features(x)), expected.cpu(), 2e-2)
        except (RuntimeError, LookupError):
            return False

    def _record(self, x: Tensor) -> _Recorder:
        with _Recorder(self.weights) as recorder:
            scores = self._classifier(x)
        recorder.output = recorder.slots.get(id(scores), -1)
        return recorder

    def features(self, x: Tensor) -> Tensor:
        """B×D, on the CPU: the inputs that the recorded calls take from the rest of the model."""
        found = []
        for part in x.split(self._reader.batch_size):
            with torch.no_grad(), self._reader.rounding():
                given = self._record(part).given
            each = [self._pooled(given[slot].float()) for slot in self._inputs]
            found.append(torch.cat([one.reshape(len(part), -1) for one in each], 1).cpu())
        return torch.cat(found)

    def _pooled(self, one: Tensor) -> Tensor:
        return one.mean((2, 3), keepdim=True) if self._pools and one.ndim == 4 else one

    def _run(self, features: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Replay the recorded calls. They were recorded for one image, so they go through vmap."""
        constants = {slot: _single(one) for slot, one in self._alone.given.items()}
        shapes = [self._pooled(constants[slot]).shape for slot in self._inputs]

        def of_one(row: Tensor) -> Tensor:
            parts = map(Tensor.view, row.split([shape.numel() for shape in shapes]), shapes)
            known = constants | dict(enumerate(weights))
            known |= dict(zip(self._inputs, parts, strict=True))
            for call in self._alone.calls:
                arguments, options = _filled(call.arguments, known)
                known[call.result.number] = call.function(*arguments, **options)
            return known[self._alone.output][0]

        return torch.vmap(of_one)(features).float()

    def scores(self, features: Tensor, weights: Sequence[Tensor] | None = None) -> Tensor:
        """The classifier's scores, on the CPU. It uses the model's own weights by default."""
        own = [one.float() for one in weights or self.weights]
        with torch.no_grad():
            return self._run(features.to(own[0].device), own).cpu()

    def can_protect(self, features: Tensor, protected: Sequence[int]) -> bool:
        """Whether `refit` can guarantee that some classes' accuracy does not fall, on any image.

        Their own weights stay as they are, which is enough for a multi-label model.
        Where the classes compete, the others' weights only fall. If the layer is linear and no
        feature is negative, as after a ReLU, no other class can then overtake them on any image.
        """
        start = [one.detach().float() for one in self.weights]
        before = self.scores(features)
        is_free = torch.ones(before.shape[1])
        is_free[list(protected)] = 0

        def fall(size: float) -> Tensor:
            lower = [one - size * start[0].std() * _by_class(is_free, one) for one in start]
            return before - self.scores(features, lower)

        once, twice = fall(1), fall(2)
        if any(_by_class(is_free, one).numel() == 1 for one in start):
            return False
        if self._classifier.task.many_labels:
            return not once[:, list(protected)].any()
        once, twice = (one - one[:, protected[0], None] for one in (once, twice))
        is_linear = same_output(twice, 2 * once, 1e-3)
        return is_linear and bool(features.min() >= 0 and once.min() >= -1e-3 * once.max())

    def refit(
        self,
        features: Tensor,
        targets: Tensor,
        shares: Tensor,
        cases: Tensor,
        classes: Sequence[int],
        protected: Sequence[int] = (),
    ) -> None:
        """Change the model's weights, as little as the targets require.

        Args:
            targets: N×outputs probabilities.
            shares: N sample weights.
            cases: N numbers. Samples from one image share a number, and are held out together.
            classes: The classes that are repaired.
            protected: The classes whose accuracy must not fall. `can_protect` must hold for them.
        """
        start = [one.detach().float().clone() for one in self.weights]
        x, targets, shares = (one.to(start[0].device) for one in (features, targets, shares))
        is_held = (cases.unique(return_inverse=True)[1] % _FOLDS == 0).to(x.device)
        only_falls = bool(protected) and not self._classifier.task.many_labels
        steps = [torch.full_like(one, _FIRST_ROOT * only_falls).requires_grad_() for one in start]
        classifier, freedom = self._classifier, torch.full(targets.shape[1:], _OTHERS_MOVE)
        freedom[list(classes)], freedom[list(protected)] = 1, 0
        sizes = [_by_class(freedom, one) for one in start]
        sizes[0] = sizes[0] * self._unit(x, start)

        def change(step: Tensor) -> Tensor:
            return -step.square() if only_falls else step

        def moved() -> list[Tensor]:
            return list(map(torch.addcmul, start, sizes, map(change, steps)))

        def loss(x: Tensor, targets: Tensor, shares: Tensor) -> Tensor:
            logits = classifier.as_logits(self._run(x, moved()))
            return classifier.task.soft_losses(logits, targets) @ (shares / shares.mean())

        def fit(penalty: float, *given: Tensor) -> None:
            def closure() -> Tensor:
                optimizer.zero_grad()
                total = (loss(*given) + penalty * change(steps[0]).square().sum()) / len(given[0])
                total.backward()
                return total

            optimizer = torch.optim.LBFGS(
                steps, max_iter=_MOST_STEPS, history_size=10, line_search_fn="strong_wolfe"
            )
            with torch.enable_grad():
                optimizer.step(closure)

        learned, held = ([one[at] for one in (x, targets, shares)] for at in (~is_held, is_held))
        best = math.inf, _PENALTIES[0], [one.detach().clone() for one in steps]
        with torch.no_grad():
            for penalty in _PENALTIES:
                fit(penalty, *learned)
                if (found := float(loss(*held))) >= best[0]:
                    break
                best = found, penalty, [one.clone() for one in steps]
            for step, kept in zip(steps, best[2], strict=True):
                step.copy_(kept)
            fit(best[1], x, targets, shares)
            for weight, new in zip(self.weights, moved(), strict=True):
                weight.copy_(new)

    def _unit(self, x: Tensor, weights: list[Tensor]) -> float:
        """The change of one weight that moves a score as a standardised feature would."""
        size = 1e-2 * float(weights[0].std()) + 1e-6
        with seeded(0), torch.no_grad():
            noise = torch.randn(weights[0].shape).to(weights[0])
            moves = self._run(x, [weights[0] + size * noise, *weights[1:]]) - self._run(x, weights)
        per_score = weights[0].numel() / (moves.shape[1] - self._classifier.has_one_logit)
        return size * math.sqrt(per_score / (float(moves.var(0).mean()) + 1e-30))
