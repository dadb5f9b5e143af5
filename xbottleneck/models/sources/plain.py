"""`Source`: the base class of the adapters, which also serves modules from no known library."""

import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from xbottleneck.base.errors import UsageError, first_line
from xbottleneck.base.text import distinct, shape_text
from xbottleneck.models.declaration import Declaration
from xbottleneck.models.preprocessing import Preprocessing
from xbottleneck.models.probing import evaluating, has_batch_norm, hooked, same_output
from xbottleneck.models.task import Task, task_of
from xbottleneck.models.transform import Pipeline
from xbottleneck.models.wiring import SIGMOIDS, Wiring, as_vectors, pooled, trace_wiring

LIKELY_SIDES = (224, 64, 32, 28, 128, 96, 256, 299)
# Receives the features that the core is about to pool, and returns the features to use.
OnFeatures = Callable[[Any], Any]


class Source:
    """The adapter for a plain module. A library's adapter overrides what that library knows.

    Attributes:
        net: The user's whole model, whose ``forward`` gives the output that is explained.
        core: The model from the library: ``net`` itself, or its submodule named ``core_name``.
        core_count: How many models from known libraries ``net`` runs.
        library: The name of the library's package.
        is_known: Whether the core is from a known library, whose preprocessing can be trusted.
        pooling_advice: What to tell the user if the model gives no single vector for each input.
        is_channels_last: Whether the feature maps are B×H×W×C.
        trusts_any_map: Whether to accept a feature map without checking its alignment.
        stages: The names of the modules that end the core's stages.
        wiring: The result of `study`, or None before the model has run.
    """

    library = ""
    is_known = False
    pooling_advice = "End it with pooling and nn.Flatten()."
    is_channels_last = trusts_any_map = False
    stages: Collection[str] = ()

    def __init__(
        self, net: Any, declared: Declaration, core_name: str = "", core_count: int = 1
    ) -> None:
        self.net, self.declared = net, declared
        self.core: Any = net.get_submodule(core_name) if core_name else net
        self.core_name, self.core_count = core_name, core_count
        self.wiring: Wiring | None = None

    @staticmethod
    def recognises(module: nn.Module) -> bool:
        return False

    @staticmethod
    def build(architecture: str, arguments: dict[str, Any]) -> nn.Module:
        """Build one of `blueprints` with random weights. It must not read any file or URL."""
        raise NotImplementedError

    @property
    def is_stock(self) -> bool:
        """Whether only the library's code runs, so that several threads may run it at once."""
        package = getattr(self.net.forward, "__module__", None) or ""
        return self.core is self.net and package.partition(".")[0] == self.library

    @property
    def knows_its_maps(self) -> bool:
        """Whether the library says which tensors are feature maps, so that they need no check."""
        return False

    def study(self, x: Tensor) -> Wiring:
        """Check that the model can be explained, and trace its wiring. The result is cached."""
        if self.wiring is not None:
            return self.wiring
        try:
            with torch.no_grad(), evaluating(self.net):
                first = self.output(x[:1].detach().clone())
                wiring = self._trace(x[:1].detach().clone())
        except TypeError as error:
            raise UsageError(
                f"The model cannot be called with one batch alone: {first_line(error)}. If it has "
                "a second input, bind that to one value, in a module of your own whose "
                "forward(self, x) returns self.net(x, self.value.expand(len(x), -1))."
            ) from error
        is_random = first.isfinite().all() and not same_output(wiring.output, first)
        if is_random and not self.declared.unprobed:
            raise UsageError(
                "The model is random even in evaluation mode: it gave two outputs for one input, "
                "so no explanation of it could be repeated. The usual cause is F.dropout without "
                "training=self.training. Make its forward deterministic after eval()."
            )
        self.wiring = wiring
        return wiring

    def of(self, net: nn.Module) -> Self:
        """Return the adapter for this model, or for one of its DataParallel replicas."""
        if net is self.net:
            return self
        other = copy.copy(self)
        other.net, other.core = net, net.get_submodule(self.core_name)
        return other

    def _trace(self, x: Tensor) -> Wiring:
        return trace_wiring(
            self.net, self.core, lambda: self.output(x), self.declared, self.is_stock
        )

    def output(self, x: Tensor) -> Tensor:
        """Return the output of the user's ``forward``, as B×n."""
        return self.vectors(self.net(x), x.shape[0])

    def vectors(self, output: Any, batch: int) -> Tensor:
        if (found := as_vectors(output, batch)) is not None:
            return found
        got, advice = f"a {type(output).__name__}", "Hold it in a module that returns the logits."
        if isinstance(output, Tensor):
            got, advice = f"a tensor of shape {shape_text(output.shape)}", self.pooling_advice
        raise UsageError(
            f"The model must give one vector for each input, but gives {got}. {advice}"
        )

    def run(self, x: Tensor, own_logits: bool, on_features: OnFeatures | None = None) -> Tensor:
        """Return the model's own logits if ``own_logits``, or else its embedding."""
        if own_logits:
            return self.study(x).activation.undo(lambda: self.output(x))
        if (layer := self.embedding_layer(self.study(x))) is None:
            return self.output(x)
        seen: list[Tensor] = []
        with hooked([self.net.get_submodule(layer)], lambda _, given: seen.append(given[0]), True):
            self.net(x)
        return pooled(seen[-1])

    def embedding_layer(self, wiring: Wiring) -> str | None:
        """Name the layer whose input is the embedding, or None if the output is the embedding.

        That layer is the core's classifier, or else the user's own last layer. In a plain module,
        a last layer with at least as many outputs as inputs counts as part of the embedding.
        """
        if self.declared.output == "features":
            return None
        is_unprobed = self.declared.unprobed or self.declared.legacy
        features = None if is_unprobed else wiring.features
        if not self.is_known:
            return features
        if self.is_alone(wiring) and self.core_class_count() and wiring.core_layer is not None:
            return wiring.core_layer
        if wiring.equals_core and not self.core_class_count():
            return None
        return wiring.last_layer or features

    def may_embed_logits(self) -> bool:
        """Whether its output is taken for the embedding only because no last layer was found."""
        wiring, declared = self.wiring, self.declared
        if wiring is None or declared.unprobed or declared.legacy or declared.output == "features":
            return False
        is_found = wiring.has_last_layer or self.embedding_layer(wiring) is not None
        return not (is_found or self.class_count() == 0)

    def is_alone(self, wiring: Wiring) -> bool:
        """Whether each image goes through one known model, once."""
        return self.core_count == 1 and wiring.core_passes == 1

    def last_stage(self, x: Tensor) -> Tensor | None:
        """Return the last stage's B×C×H×W feature map, if the library can give it."""
        return None

    @property
    def is_scripted(self) -> bool:
        """Whether the model has layers in TorchScript, which take no hooks."""
        scripted = (part for part in self.net.modules() if isinstance(part, torch.jit.ScriptModule))
        return any(next(part.parameters(), None) is not None for part in scripted)

    def input_channels(self) -> int:
        first = _first_weight(self.core)
        return first.shape[1] if first is not None and first.ndim == 4 else 3

    def preprocessing(self) -> Pipeline:
        """Return the model's training preprocessing. The default has ImageNet's statistics."""
        return Preprocessing((self.input_channels(), 224, 224))

    def stores_preprocessing(self, pipeline: Pipeline) -> bool:
        """Whether `preprocessing` belongs to these weights, and is not only a default."""
        return self.declared.checkpoint is None and self.core_class_names() is not None

    def likely_shapes(self, own: tuple[int, int, int]) -> list[tuple[int, ...]]:
        """List the input shapes to try if the user gives none. ``own`` is `preprocessing`'s."""
        if self.is_known:  # the user's module may make three channels from one
            return [own] if self.is_stock else [own, (1, *own[1:])]
        if (first := _first_weight(self.net)) is None:
            return []
        if first.ndim == 4:
            return [(first.shape[1], side, side) for side in LIKELY_SIDES]
        return [(first.shape[1],)]

    def core_class_count(self) -> int | None:
        """Count the core's classes. Return 0 if it has no classifier, or None if unknown."""
        count = getattr(self.core, "num_classes", None)
        return count if isinstance(count, int) else None

    def core_class_names(self) -> Sequence[str] | None:
        return None

    def class_count(self) -> int | None:
        wiring, count = self.wiring, self.core_class_count()
        if self.declared.output == "features":
            return 0
        if wiring is None or not self.is_known:
            return count
        is_encoder = count == 0 and wiring.equals_core
        return 0 if is_encoder else wiring.output_count

    def class_names(self) -> list[str] | None:
        """Name the outputs, from the declaration, or else the checkpoint, or else the core."""
        given, file = self.declared.classes, self.declared.checkpoint
        for own in filter(None, (given, file.classes if file else None)):
            count = self.wiring.output_count if self.wiring else len(own)
            if len(own) == count or (count, len(own)) == (1, 2):
                return list(own)
            if own is given:
                raise UsageError(
                    f"{len(own):,} classes were declared, but the model has {count:,} outputs."
                )
        names = self.core_class_names() if self.wiring and self.wiring.follows_core else None
        if names is None or len(names) != self.class_count():
            return None
        return distinct(names)

    def task(self) -> Task:
        """The task that the user declared, or else the one that the model shows."""
        if self.wiring is not None and self.wiring.output_count == 1:
            return Task()
        if self.declared.many_labels is not None:
            return task_of(self.declared.many_labels)
        return task_of(self.wiring is not None and self._looks_multi_label(self.wiring))

    def _looks_multi_label(self, wiring: Wiring) -> bool:
        return wiring.activation.name in SIGMOIDS

    def layer_numbers(self, coarse: bool) -> dict[str, int]:
        """Map each weight's name to its depth, for layer-wise learning rate decay."""
        names = [name for name, _ in self.net.named_parameters()]
        layers = list(dict.fromkeys(name.rpartition(".")[0] for name in names))
        return {name: layers.index(name.rpartition(".")[0]) for name in names}

    def blueprints(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yield guesses at the architecture and the arguments that would rebuild the model."""
        return iter(())

    def needs_two_inputs(self) -> bool:
        """Whether a gradient must be taken with a batch of two or more.

        On a CPU, torch 2.14 scrambles batch norm's gradient for a batch of one if its output was
        flattened into tokens. In the known libraries, that needs attention or LayerNorm.
        """
        parts = self.net.modules()
        has_tokens = any("Att" in type(p).__name__ or isinstance(p, nn.LayerNorm) for p in parts)
        return self.is_scripted or (has_batch_norm(self.net) and (has_tokens or not self.is_known))


def _first_weight(net: nn.Module) -> Tensor | None:
    """Return a tensor shaped like the first convolutional or linear weight, even in TorchScript."""
    for part in net.modules():
        if isinstance(part, nn.Conv2d):
            return torch.empty(0, part.in_channels, 0, 0)
        if isinstance(part, nn.Linear):
            return torch.empty(0, part.in_features)
        if getattr(part, "original_name", None) in ("Conv2d", "Linear"):
            return dict(part.named_parameters())["weight"]
    return None


def made_by(module: nn.Module, package: str) -> type | None:
    """Return the module's class, or its nearest base class, that a package defines."""
    return next((c for c in type(module).__mro__ if c.__module__.startswith(f"{package}.")), None)
