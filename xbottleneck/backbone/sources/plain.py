"""What the library needs to know about a model, and the answers for a module of unknown make."""

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor, nn

from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.probing import has_batch_norm

_LIKELY_SIDES = (224, 64, 32, 28, 128, 96, 256, 299)


class Source:
    """A plain module. Each library's adapter overrides whatever that library can tell.

    Attributes:
        is_known: Whether it is an image model from a known library. Its preprocessing can then be
            trusted, and it is safe to reorder its memory or to run it in several threads.
        pooling_advice: What to do if the model gives no single vector for each input.
        is_channels_last: Whether its maps are B×H×W×C.
        stages: The names of the modules that end its stages.
    """

    is_known = False
    pooling_advice = "End it with pooling and nn.Flatten()."
    is_channels_last = False
    stages: Collection[str] = ()

    def __init__(self, net: Any) -> None:
        self.net = net

    def run(self, x: Tensor, own_logits: bool) -> Any:
        """The model's own output, or else its embedding. A plain module's are the same."""
        return self.net(x)

    def final_features(self, x: Tensor) -> Any:
        """What the model pools, if its library says. `run_head` finishes from there."""
        return None

    def run_head(self, features: Any, own_logits: bool) -> Any:
        raise NotImplementedError

    def last_stage(self, x: Tensor) -> Tensor | None:
        """The last stage's B×C×H×W map, if its library can give that."""
        return None

    def _first_layer(self) -> nn.Conv2d | nn.Linear | None:
        return next((m for m in self.net.modules() if isinstance(m, nn.Conv2d | nn.Linear)), None)

    def input_channels(self) -> int:
        return getattr(self._first_layer(), "in_channels", 3)

    def preprocessing(self) -> Preprocessing:
        """What the model was trained with. If that is unknown, ImageNet's statistics."""
        return Preprocessing((self.input_channels(), 224, 224))

    def likely_shapes(self) -> list[tuple[int, ...]]:
        """Input shapes to try, when the user names none."""
        layer = self._first_layer()
        if isinstance(layer, nn.Conv2d):
            return [(layer.in_channels, side, side) for side in _LIKELY_SIDES]
        return [] if layer is None else [(layer.in_features,)]

    def class_count(self) -> int | None:
        count = getattr(self.net, "num_classes", None)
        return count if isinstance(count, int) else None

    def class_names(self) -> list[str] | None:
        return None

    def blueprints(self) -> Iterator[dict[str, Any]]:
        """Guesses at the architecture and the arguments that would build the model again."""
        return iter(())

    def needs_two_inputs(self) -> bool:
        """Whether a gradient must be taken with a batch of two or more.

        On a CPU, torch 2.14 scrambles batch norm's gradient for a batch of one if its output was
        flattened into tokens.
        """
        return has_batch_norm(self.net)
