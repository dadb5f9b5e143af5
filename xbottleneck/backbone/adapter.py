"""One interface over the user's model."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from xbottleneck.backbone import entry, spatial
from xbottleneck.backbone.hooks import copy_of
from xbottleneck.backbone.map_search import find_tap
from xbottleneck.backbone.preprocessing import Preprocessing
from xbottleneck.backbone.probing import evaluating, probe_input, same_output
from xbottleneck.backbone.sources import source_of, unwrap
from xbottleneck.base.checks import check_count
from xbottleneck.base.devices import moved
from xbottleneck.base.errors import DataError, UsageError, first_line
from xbottleneck.base.names import shape_text

# What torch and timm raise when an input has the wrong size.
_SHAPE_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)


class Backbone(nn.Module):
    """A private copy of the user's model, frozen until `requires_grad_` says otherwise.

    Calling it gives the B×D embedding. While frozen it stays in evaluation mode, so that batch
    norm statistics do not drift.

    Args:
        net: Any module that gives one vector for each input.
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
        net, declared = unwrap(net)
        self.net = _private_copy(net)
        weights = itertools.chain(self.net.parameters(), self.net.buffers())
        sample = next((w for w in weights if w.is_floating_point()), torch.empty(0))
        # Follows .to(), so that device and dtype are known even for a module with no weights.
        self.register_buffer("_anchor", sample.new_empty(0), persistent=False)
        changes = {**declared.preprocessing, **(preprocessing or {})}
        size = changes.pop("input_size", declared.input_size)
        self.source = source_of(self.net, replace(declared, preprocessing=changes))
        self.preprocessing = self.source.preprocessing()
        self.input_shape: tuple[int, ...] | None = None
        self.width: int | None = None
        # For each shape of input, where its map is, or why it has none.
        self._taps: dict[tuple[int, ...], spatial.Tap | str] = {}
        self._may_reorder = self.source.is_stock
        self._find_shape(size if input_size is None else input_size)
        if self.input_shape is not None and len(self.input_shape) == 3:
            self._study(self.accept(probe_input(self.input_shape).to(self.device)))
        self.preprocessing = self.preprocessing.updated(changes)
        self.train()

    def _study(self, x: Tensor) -> None:
        """Learn what the user's own code does before and after the library's model."""
        source = self.source
        source.study(x)
        if source.is_stock:
            return
        if not entry.is_passed_on(self.net, source.core, x) and (
            top := entry.pixel_range(self.net, x)
        ):
            self.preprocessing = self.preprocessing.updated({"mean": 0.0, "std": 1 / top})
        if source.is_known:
            # Their code may call .view() on what is no longer contiguous.
            with torch.no_grad(), suppress(RuntimeError):
                self.net(torch.cat([x, x]).contiguous(memory_format=torch.channels_last))
                self._may_reorder = True

    @property
    def many_labels(self) -> bool:
        """Whether each of its own outputs is a label that is present or absent on its own."""
        return self.source.has_many_labels()

    @property
    def last_layer(self) -> nn.Linear | None:
        """The linear layer that is proved to turn the embedding into the logits, if one does."""
        name = self.source.wiring and self.source.wiring.last_layer
        layer = self.net.get_submodule(name) if name else None
        if not isinstance(layer, nn.Linear) or layer.in_features != self.width:
            return None
        x = probe_input(self.input_shape or ()).to(self.device)
        with torch.no_grad(), evaluating(self):
            return layer if same_output(layer(self(x)), self.logits(x)) else None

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
            shapes = self.source.likely_shapes(self.preprocessing.input_size)
        else:
            sides = tuple(size) if isinstance(size, Sequence) else (size, size)
            if len(sides) not in (2, 3):
                raise UsageError(f"input_size must be a side, or height and width; got {size!r}.")
            sides = tuple(check_count("input_size", side) for side in sides)
            own = self.preprocessing.input_size
            full = self.preprocessing.updated({"input_size": (*own[: 3 - len(sides)], *sides)})
            is_open = self.source.is_known and len(sides) == 2
            shapes = self.source.likely_shapes(full.input_size) if is_open else [full.input_size]
        errors = []
        for shape in shapes:
            try:
                self.measure(shape)
                return
            except DataError as error:
                errors.append(error.__cause__ or error)
        # A module of the user's own may take an input that cannot be guessed.
        if size is not None or self.source.is_stock:
            raise UsageError(
                f"The model does not run on inputs of shape {shape_text(shapes[0])} "
                f"({first_line(errors[0])}). Pass input_size= with the size that it was built for; "
                "timm's transformers take img_size= in timm.create_model."
            ) from errors[0]

    def measure(self, shape: Sequence[int]) -> None:
        """Adopt the shape of one input, and learn the embedding's width from it."""
        if not self.source.is_stock:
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
            embedding = self.source.run(x, own_logits=False)
        if self.width is not None and embedding.shape[1] != self.width:
            raise self._wrong_shape(x, f"its embedding has {embedding.shape[1]} features")
        return embedding

    def logits(self, x: Tensor) -> Tensor:
        """The model's own output, B×classes; or the logits behind it, if that is probabilities."""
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
        tap = self._tap_or_cause(x)
        if isinstance(tap, str):
            raise UsageError(
                f"This model has no spatial map for inputs of {shape_text(x.shape)}: {tap}."
            )
        return tap

    def tap(self, x: Tensor) -> spatial.Tap | None:
        """Where the spatial map is, for inputs of this shape; None if there is none."""
        tap = self._tap_or_cause(x)
        return None if isinstance(tap, str) else tap

    def _tap_or_cause(self, x: Tensor) -> spatial.Tap | str:
        shape = tuple(x.shape[1:])
        if len(shape) == 3 and shape not in self._taps:
            with torch.inference_mode(False), evaluating(self), self._explaining_shape(x):
                self._taps[shape] = find_tap(self.source, probe_input(shape).to(self._anchor))
        return self._taps.get(shape, "they are not images")

    def arrange(self, x: Tensor) -> Tensor:
        """A batch on the model's device, in the memory order that it runs fastest with."""
        x = moved(x, self.device)
        fast = x.ndim == 4 and self._may_reorder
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
        if self.source.is_stock:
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
            has_other_cause = isinstance(error, torch.OutOfMemoryError | UsageError)
            if has_other_cause or tuple(x.shape[1:]) == self.input_shape:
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
        copied = copy_of(net)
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
