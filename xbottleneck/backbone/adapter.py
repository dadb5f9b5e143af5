"""One interface over any timm model or plain module."""

import copy
import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from xbottleneck.backbone import spatial
from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.probing import evaluating, probe_input
from xbottleneck.backbone.sources import source_of, unwrap
from xbottleneck.base.checks import check_count
from xbottleneck.base.errors import DataError, UsageError, first_line
from xbottleneck.base.names import shape_text

# What torch and timm raise when an input has the wrong size.
_SHAPE_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)


class Backbone(nn.Module):
    """A private copy of the user's model, frozen until `requires_grad_` says otherwise.

    Calling it gives the B×D embedding. While frozen it stays in evaluation mode, so that batch
    norm statistics do not drift.

    Args:
        net: A timm model, or a module that gives one vector for each input.
        input_size: One side, or height and width, in place of the model's own size.
        preprocessing: Fields of `Preprocessing` to change, such as ``{"crop_pct": 1.0}``.

    Attributes:
        net: The copy.
        source: What its library says about it.
        preprocessing: How images become inputs.
        input_shape: One input's shape, and
        width: D. Both are None for a plain module of unknown input, until it has seen a batch.
    """

    _anchor: Tensor

    def __init__(
        self,
        net: nn.Module,
        input_size: int | Sequence[int] | None = None,
        preprocessing: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.net = _private_copy(unwrap(net))
        weights = itertools.chain(self.net.parameters(), self.net.buffers())
        sample = next((w for w in weights if w.is_floating_point()), torch.empty(0))
        # Follows .to(), so that device and dtype are known even for a module with no weights.
        self.register_buffer("_anchor", sample.new_empty(0), persistent=False)
        self.source = source_of(self.net)
        self.preprocessing = self.source.preprocessing()
        self.input_shape: tuple[int, ...] | None = None
        self.width: int | None = None
        self.many_labels = False
        self._taps: dict[tuple[int, ...], spatial.Tap | None] = {}
        changes = dict(preprocessing or {})
        size = changes.pop("input_size", None)
        self._find_shape(size if input_size is None else input_size)
        self.preprocessing = self.preprocessing.updated(changes)
        self.train()

    @property
    def device(self) -> torch.device:
        return self._anchor.device

    @property
    def dtype(self) -> torch.dtype:
        return self._anchor.dtype

    @property
    def frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.net.parameters())

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        self.net.train(mode and not self.frozen)
        return self

    def _find_shape(self, size: int | Sequence[int] | None) -> None:
        if size is None:
            shapes = self.source.likely_shapes()
        else:
            sides = tuple(size) if isinstance(size, Sequence) else (size, size)
            if len(sides) not in (2, 3):
                raise UsageError(f"input_size must be a side, or height and width; got {size!r}.")
            sides = tuple(check_count("input_size", side) for side in sides)
            full = (*self.preprocessing.input_size[: 3 - len(sides)], *sides)
            shapes = [self.preprocessing.updated({"input_size": full}).input_size]
        for shape in shapes:
            try:
                self.measure(shape)
                return
            except DataError as error:
                if self.source.is_known or size is not None:
                    raise UsageError(
                        f"The model does not run on inputs of shape {shape_text(shape)} "
                        f"({first_line(error.__cause__ or error)}). Pass input_size= with the size "
                        "that it was built for; transformers take img_size= in timm.create_model."
                    ) from error

    def measure(self, shape: Sequence[int]) -> None:
        """Adopt the shape of one input, and learn the embedding's width from it."""
        if not self.source.is_known:
            self.width = None  # it may depend on the shape
        self.width = self.probe(shape).shape[1]
        self.input_shape = tuple(shape)
        if len(shape) == 3:
            self.preprocessing = self.preprocessing.updated({"input_size": tuple(shape)})

    def restore(self, shape: Sequence[int], preprocessing: Mapping[str, Any]) -> None:
        """Adopt a saved input shape and preprocessing."""
        if tuple(shape) != self.input_shape:
            self.measure(shape)
        self.preprocessing = Preprocessing(**preprocessing)

    def probe(self, shape: Sequence[int]) -> Tensor:
        """The 1×D embedding of a fixed noise input, which tells two backbones' behaviour apart."""
        with torch.no_grad(), evaluating(self):
            return self(probe_input(tuple(shape)).to(self.device)).float().cpu()

    def forward(self, x: Tensor) -> Tensor:
        x = self.accept(x)
        with self._explaining_shape(x):
            output = self.source.run(x, own_logits=False)
        embedding = self._as_vectors(output, x.shape[0])
        if self.width is not None and embedding.shape[1] != self.width:
            raise self._wrong_shape(x, f"its embedding has {embedding.shape[1]} features")
        return embedding

    def _as_vectors(self, output: Any, batch: int) -> Tensor:
        got = f"a {type(output).__name__}"
        if isinstance(output, Tensor) and output.ndim >= 2 and output.shape[0] == batch:
            if all(side == 1 for side in output.shape[2:]):
                return output.flatten(1)
            got = f"a tensor of shape {shape_text(output.shape)}"
        raise UsageError(
            f"The model must give one vector for each input, but gives {got}. "
            f"{self.source.pooling_advice}"
        )

    def logits(self, x: Tensor) -> Tensor:
        """The model's own output, B×classes."""
        x = self.accept(x)
        with self._explaining_shape(x):
            return self.source.run(x, own_logits=True)

    def feature_map(self, x: Tensor) -> Tensor:
        """The last spatial features that the embedding depends on, B×C×H×W."""
        return self.outputs_and_map(x)[1]

    def outputs_and_map(self, x: Tensor, own_logits: bool = False) -> tuple[Tensor, Tensor]:
        """The embedding, or else the model's own output, and the feature map: both in one pass."""
        x = self.accept(x)
        tap = self.require_tap(x)
        outputs, tapped = spatial.run_tapped(self.source, tap, x, own_logits=own_logits)
        return outputs, tap.as_map(tapped[-1])

    def require_tap(self, x: Tensor) -> spatial.Tap:
        tap = self.tap(x)
        if tap is None:
            raise UsageError(f"This model has no spatial map for inputs of {shape_text(x.shape)}.")
        return tap

    def tap(self, x: Tensor) -> spatial.Tap | None:
        """Where the spatial map is, for inputs of this shape; None if there is none."""
        shape = tuple(x.shape[1:])
        if len(shape) == 3 and shape not in self._taps:
            with torch.inference_mode(False), evaluating(self), self._explaining_shape(x):
                noise = probe_input(shape).to(self._anchor)
                self._taps[shape] = spatial.find_tap(self.source, noise)
        return self._taps.get(shape)

    def arrange(self, x: Tensor) -> Tensor:
        """A batch on the model's device, in the memory order that it runs fastest with."""
        x = x.to(self.device)
        fast = x.ndim == 4 and self.source.is_known
        return x.contiguous(memory_format=torch.channels_last) if fast else x.contiguous()

    def accept(self, x: Tensor) -> Tensor:
        """Check a batch, and give it the model's floating-point type."""
        if not isinstance(x, Tensor):
            raise DataError(
                f"The model takes a batch as a tensor; got {type(x).__name__}. "
                "For files and PIL images, use model.predict or model.explain."
            )
        if x.ndim < 2 or x.shape[0] == 0:
            raise self._wrong_shape(x, "that is not a batch of one input or more")
        if self.source.is_known:
            if x.ndim != 4 or x.shape[1] != self.preprocessing.input_size[0]:
                raise self._wrong_shape(x)
            if not x.is_floating_point():
                raise DataError(
                    f"Tensors are taken as already preprocessed, but this one holds {x.dtype}. "
                    "Normalise it, or pass the path or PIL image."
                )
        return x.to(self.dtype) if x.is_floating_point() else x

    @contextmanager
    def _explaining_shape(self, x: Tensor) -> Iterator[None]:
        try:
            yield
        except _SHAPE_ERRORS as error:
            if tuple(x.shape[1:]) == self.input_shape or isinstance(error, torch.OutOfMemoryError):
                raise
            raise self._wrong_shape(x, first_line(error)) from error

    def _wrong_shape(self, x: Tensor, cause: str = "") -> DataError:
        message = f"The model cannot take a tensor of shape {shape_text(x.shape)}"
        message += f" ({cause})." if cause else "."
        if self.input_shape is not None:
            message += f" It expects batch×{shape_text(self.input_shape)}."
            if x.ndim == len(self.input_shape):
                message += " For one input, add the batch dimension with x[None]."
            elif x.ndim == 4 and x.shape[3] == self.input_shape[0]:
                message += " Put the channels second, with x.permute(0, 3, 1, 2)."
        return DataError(message)

    def fingerprint(self) -> str:
        """A digest of the architecture and of every weight."""
        layers = [(name, type(part).__qualname__) for name, part in self.net.named_modules()]
        digest = hashlib.sha256(repr(layers).encode())
        for name, weight in self.net.state_dict().items():
            if isinstance(weight, Tensor):
                digest.update(f"{name} {weight.dtype} {tuple(weight.shape)}".encode())
                digest.update(weight.cpu().reshape(-1).view(torch.uint8).numpy().data)
        return digest.hexdigest()


def _private_copy(net: nn.Module) -> nn.Module:
    try:
        copied = copy.deepcopy(net)
    except Exception as error:
        raise UsageError(
            f"xbottleneck works on a copy of your model, but copy.deepcopy failed "
            f"({first_line(error)}). Remove what cannot be copied, such as a stored activation."
        ) from error
    copied.zero_grad()
    for weight in copied.parameters():
        if not nn.parameter.is_lazy(weight):
            weight.requires_grad_(False)
    return copied.eval()
