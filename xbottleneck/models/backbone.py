"""`Backbone`: a copy of the user's model that gives its embedding, logits and feature map."""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from xbottleneck.base.devices import fastest_layout, moved
from xbottleneck.base.errors import (
    DataError,
    NoFeatureMap,
    UsageError,
    XBottleneckError,
    first_line,
)
from xbottleneck.base.text import shape_text
from xbottleneck.models import spatial, wiring
from xbottleneck.models.declaration import (
    DECLARED,
    PREPROCESSING,
    STORED,
    Declaration,
    Declared,
    Origins,
    PreprocessingLike,
    Setup,
)
from xbottleneck.models.first_guess import (
    first_decoding,
    first_guess,
    likely_inputs,
    said_origins,
)
from xbottleneck.models.preprocessing import OPEN, Decoding, Preprocessing
from xbottleneck.models.probing import (
    copy_of,
    evaluating,
    leaves,
    probe_input,
    same_output,
    weights_of,
)
from xbottleneck.models.sources import source_of, unwrap
from xbottleneck.models.task import Task
from xbottleneck.models.transform import Pipeline, does_as

# What torch and timm raise when an input has the wrong size.
_SHAPE_ERRORS = (AssertionError, IndexError, RuntimeError, ValueError)


class Backbone(nn.Module):
    """A private copy of the user's model, frozen until `requires_grad_` is called.

    Calling it gives the B×D embedding. While frozen it stays in evaluation mode, so that batch
    norm statistics do not drift.

    Args:
        net: Any module that gives one vector for each input.
        input_size: One side, or height and width, to use in place of the model's own size.
            Three numbers give the shape of tensors that are already preprocessed.
        preprocessing: A transform, or a dict of the `Preprocessing` fields to change.

    Attributes:
        net: The copy.
        source: The adapter for the library that the model comes from.
        preprocessing: Turns an image into an input tensor.
        decoding: The settings for reading image files.
        width: D. For a plain module whose input shape is unknown, it is None until measured.
        recorded_origins: `origins`, without the effect of training in the user's own loop.
        makes_tensors: Whether the user's own training loop gets its tensors from `preprocessing`.
    """

    not_weights = ("foreign_tensors",)
    foreign_tensors: Tensor
    _anchor: Tensor

    def __init__(
        self,
        net: nn.Module,
        input_size: int | Sequence[int] | None = None,
        preprocessing: PreprocessingLike | None = None,
    ) -> None:
        super().__init__()
        net, declared = unwrap(net)
        self.net = _private_copy(net)
        weights = itertools.chain(self.net.parameters(), self.net.buffers())
        sample = next((w for w in weights if w.is_floating_point()), torch.empty(0))
        # Follows .to(), so that device and dtype are known even for a module with no weights.
        self.register_buffer("_anchor", sample.new_empty(0), persistent=False)
        # Positive after training on tensors whose preprocessing is unknown. It is a floating-point
        # buffer so that a moving average of the model inherits it.
        self.register_buffer("foreign_tensors", sample.new_zeros(()))
        self.makes_tensors = False
        declared = declared.with_preprocessing(input_size, preprocessing)
        self.source = source_of(self.net, declared)
        self.preprocessing, self.recorded_origins = first_guess(self.source)
        self.decoding = first_decoding(declared)
        self._input_shape: tuple[int, ...] | None = None
        self._foreign_shape: tuple[int, ...] | None = None
        self.width: int | None = None
        # For each input shape, the location of the feature map or the reason that there is none.
        self._taps: dict[tuple[int, ...], spatial.Tap | str] = {}
        self._colour_scales: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}
        self._may_reorder = self.source.is_stock
        self._find_shape(declared.input_size)
        if self.input_shape is not None and len(self.input_shape) == 3:
            self._study(self.accept(probe_input(self.input_shape).to(self.device)))
        self.preprocessing = self.preprocessing.updated(declared.preprocessing)
        self.origins = self.origins.updated(said_origins(self.source, self.origins))
        self.train()

    def _study(self, x: Tensor) -> None:
        """Find out what the user's own code does before and after the library's model."""
        source = self.source
        source.study(x)
        if source.is_stock:
            return
        is_open = not (source.declared.transform or source.declared.inherited)
        if (
            is_open
            and not wiring.is_passed_on(self.net, source.core, x)
            and (top := wiring.pixel_range(self.net, x))
        ):
            self.preprocessing = self.preprocessing.updated({"mean": 0.0, "std": 1 / top})
            self.origins = self.origins.updated({"mean": STORED, "std": STORED})
        if source.is_known:
            # The user's code may call .view(), which fails on a channels-last tensor.
            with torch.no_grad(), suppress(RuntimeError):
                self.net(torch.cat([x, x]).contiguous(memory_format=torch.channels_last))
                self._may_reorder = True

    @property
    def input_shape(self) -> tuple[int, ...] | None:
        """The shape of one input, or None if it is not known yet."""
        return self._foreign_shape or self._input_shape

    @property
    def origins(self) -> Origins:
        """Where the weights, the class names and each preprocessing setting came from."""
        if self.foreign_tensors > 0:
            return self.recorded_origins.updated(reads_images=False)
        return self.recorded_origins

    @origins.setter
    def origins(self, origins: Origins) -> None:
        self.recorded_origins = origins

    def note_training(self, shape: Sequence[int]) -> None:
        """Record that the model is being trained on the user's own tensors of this shape."""
        said = {name for name in PREPROCESSING if self.recorded_origins[name] == DECLARED}
        # A declared size may differ on purpose, as when training is on smaller crops.
        is_of_size = "input_size" in said or tuple(shape) == self._input_shape
        is_known = self.makes_tensors or bool(said - {"input_size"})
        if len(shape) == 3 and not (is_known and is_of_size):
            self.foreign_tensors.fill_(1)
            self._foreign_shape = tuple(map(int, shape))

    def require_images(self) -> None:
        if not self.origins.reads_images:
            raise UsageError(
                "This model was trained on tensors, and does not know how they were made from "
                "images, so it cannot read images itself. Give it the transform that you evaluate "
                "with: xb.declare(model, preprocessing=transform). The wrap_ functions and xb.load "
                "take preprocessing= too, and a command takes --transform."
            )

    def declare(
        self, size: int | Sequence[int] | None, given: PreprocessingLike, decoding: Decoding = OPEN
    ) -> None:
        """Replace the preprocessing. ``size`` defaults to that of the training tensors."""
        said = Declaration().with_preprocessing(size, given)
        if said.transform is None and said.input_size is None:
            said = replace(said, input_size=(self.input_shape or ())[1:] or None)
        # Try the declaration on a second backbone, so that a wrong one leaves this one unchanged.
        facts = {name: getattr(self.source.declared, name) for name in ("legacy", "unprobed")}
        said = replace(said, output=self.source.declared.output, decoding=decoding, **facts)
        other = Backbone(Declared(self.net, said))
        if self.width not in (None, other.width):
            raise UsageError(
                f"On inputs of {shape_text(other.input_shape or ())} the model has {other.width} "
                f"features, but it was trained with {self.width}. Give the size of its tensors."
            )
        if said.transform is size is None and other.input_shape != self.input_shape:
            raise UsageError(
                f"The model was trained on tensors of {shape_text(self.input_shape or ())}, but "
                f"this preprocessing gives {shape_text(other.input_shape or ())}. Leave its "
                "input_size out; or if another size is meant, pass it as input_size= too."
            )
        pixels = {name: other.origins[name] for name in PREPROCESSING}
        self.adopt(other.preprocessing, other.input_shape)
        self.decoding = other.decoding.over(self.decoding)
        self.origins = self.recorded_origins.updated(pixels, reads_images=True)
        self.foreign_tensors.zero_()

    def take_tensors(self, shape: Sequence[int], transform: Callable[..., Any] | None) -> None:
        """Prepare for training on tensors of this shape, which ``transform`` made, if given."""
        if transform is not None and self.source.declared.transform is None:
            # A transform that works only on the data set's own images cannot be used on files.
            with suppress(XBottleneckError):
                self.declare(tuple(shape), transform)
        self.note_training(shape)

    @property
    def task(self) -> Task:
        """The task of the model's own head."""
        return self.source.task()

    @property
    def last_layer(self) -> nn.Linear | None:
        """The linear layer that turns the embedding into the logits, if a test confirms one."""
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

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freeze or unfreeze the weights that the embedding depends on.

        Others, such as the old head's, stay frozen, or DistributedDataParallel would wait for them.
        """
        weights = [one for one in self.net.parameters() if one.is_floating_point()]
        for weight in weights:
            weight.requires_grad_(requires_grad)
        if requires_grad and self.input_shape is not None:
            with torch.inference_mode(False), torch.enable_grad(), evaluating(self):
                used = leaves(self(probe_input(self.input_shape).to(self.device)))
            for weight in weights:
                weight.requires_grad_(weight in used)
        return self.train(self.training)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        state.setdefault(f"{prefix}foreign_tensors", self.foreign_tensors)
        super()._load_from_state_dict(state, prefix, *rest)

    def setup(
        self, classes: Sequence[str], on_tensors: bool = False, own_head: bool = True
    ) -> Setup:
        """Describe how the model is run. ``own_head`` is False for a head that we fitted."""
        shape = self.input_shape or ()
        is_on_images = len(shape) == 3 and not on_tensors and self.origins.reads_images
        pipeline = self.preprocessing if is_on_images else None
        origins = self.origins if own_head else self.origins.updated({"classes": STORED})
        if not own_head and origins.check.startswith("Unchecked"):
            origins = origins.updated(check="Its head is trained with this preprocessing.")
        return Setup.of(pipeline, shape, self.decoding, origins, classes)

    def _find_shape(self, size: int | Sequence[int] | None) -> None:
        """Adopt the first likely input shape that the model accepts, with its preprocessing."""
        tries, errors = likely_inputs(self.source, self.preprocessing, size), []
        is_of_tensors = isinstance(size, Sequence) and len(size) == 3
        for shape, transform in tries.items():
            try:
                self.measure(shape)
            except DataError as error:
                errors.append(error.__cause__ or error)
                continue
            if transform is not None:
                self.preprocessing = transform
            elif len(shape) == 3 and not is_of_tensors:
                self.preprocessing = self.preprocessing.updated({"input_size": shape})
            return
        # A module of the user's own may take an input that cannot be guessed.
        if size is not None or self.source.is_stock or self.source.declared.transform:
            shape = next(iter(tries))
            advice = (
                "Their channels seem to come last. Move them first, with x.permute(0, 3, 1, 2)."
                if len(shape) == 3 and shape[2] in (1, 3) and shape[0] > 4
                else "Pass input_size= with the size that it was built for; timm's transformers "
                "take img_size= in timm.create_model."
            )
            raise UsageError(
                f"The model does not run on inputs of shape {shape_text(shape)} "
                f"({first_line(errors[0])}). {advice}"
            ) from errors[0]

    def measure(self, shape: Sequence[int]) -> None:
        """Adopt this shape for one input, and measure the embedding's width on it."""
        if not self.source.is_stock:
            self.width = None  # it may depend on the shape
        self.width = self.probe(shape).shape[1]
        self._input_shape, self._foreign_shape = tuple(shape), None
        if len(shape) == 3 and isinstance(self.preprocessing, Preprocessing):
            self.preprocessing = self.preprocessing.updated({"input_size": tuple(shape)})

    def adopt(self, pipeline: Pipeline, shape: Sequence[int] | None = None) -> None:
        """Switch to another preprocessing. ``shape`` defaults to the shape that it produces."""
        if (shape := tuple(shape or pipeline.input_size)) != self._input_shape:
            self.measure(shape)
        self.preprocessing, self._foreign_shape = pipeline, None

    def take_setup(self, other: "Backbone") -> None:
        """Take the preprocessing of another copy of this model, unless another was declared."""
        ours, theirs = self.preprocessing, other.preprocessing
        said = [name for name in PREPROCESSING if self.origins[name] == DECLARED]
        if isinstance(ours, Preprocessing) and isinstance(theirs, Preprocessing):
            differs = any(getattr(ours, name) != getattr(theirs, name) for name in said)
        else:
            differs = bool(said) and not does_as(ours, theirs)
        if differs:
            raise UsageError(
                "The result that you passed was made with other preprocessing than you declared "
                "here. Leave out either the result or the declaration."
            )
        self.adopt(theirs, other.input_shape)
        self.decoding, self.origins = other.decoding, other.origins

    def declaration(self) -> Declaration:
        """Return a declaration that gives another backbone this preprocessing and decoding."""
        return replace(
            self.source.declared,
            input_size=None,
            preprocessing={},
            transform=None,
            unprobed=False,
            decoding=self.decoding,
            inherited=(self.preprocessing, self.origins),
        )

    def probe(self, shape: Sequence[int]) -> Tensor:
        """Return the 1×D embedding of a fixed noise input, to compare two backbones by."""
        with torch.no_grad(), evaluating(self):
            return self(probe_input(tuple(shape)).to(self.device)).float().cpu()

    def forward(self, x: Tensor) -> Tensor:
        x = self.accept(x)
        with self._explaining_shape(x):
            embedding = self.source.of(self.net).run(x, own_logits=False)
        if self.width is not None and embedding.shape[1] != self.width:
            raise self._wrong_shape(x, f"its embedding has {embedding.shape[1]} features")
        return embedding

    def logits(self, x: Tensor) -> Tensor:
        """Return the model's own B×K logits. A final softmax or sigmoid is undone."""
        x = self.accept(x)
        with self._explaining_shape(x):
            return self.source.run(x, own_logits=True)

    def feature_map(self, x: Tensor) -> Tensor:
        """Return the last B×C×h×w feature map that the embedding depends on."""
        return self.outputs_and_map(x)[1]

    def outputs_and_map(self, x: Tensor, own_logits: bool = False) -> tuple[Tensor, Tensor]:
        """Return the embedding, or the model's own logits, and the feature map from one pass."""
        x = self.accept(x)
        tap = self.require_tap(x)
        outputs, tapped = spatial.run_tapped(self.source, tap, x, own_logits=own_logits)
        return outputs, tap.as_map(tapped[-1])

    def share_findings(self, other: "Backbone") -> None:
        """Keep what probing finds, such as the feature map's location, with an identical copy."""
        self._taps, self._colour_scales = other._taps, other._colour_scales

    def require_tap(self, x: Tensor) -> spatial.Tap:
        tap = self._tap_or_cause(x)
        if isinstance(tap, str):
            raise NoFeatureMap(
                f"This model has no spatial map for inputs of {shape_text(x.shape)}: {tap}."
            )
        return tap

    def tap(self, x: Tensor) -> spatial.Tap | None:
        """Locate the feature map for inputs of this shape. Return None if there is none."""
        tap = self._tap_or_cause(x)
        return None if isinstance(tap, str) else tap

    def _tap_or_cause(self, x: Tensor) -> spatial.Tap | str:
        shape = tuple(x.shape[1:])
        if len(shape) == 3 and shape not in self._taps:
            with torch.inference_mode(False), evaluating(self), self._explaining_shape(x):
                self._taps[shape] = spatial.find_tap(
                    self.source, probe_input(shape).to(self._anchor)
                )
        return self._taps.get(shape, "they are not images")

    def colour_scale(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and standard deviation of the colours, each C×1×1, in the units of x.

        They are 0 and 1, unless the model normalises its input inside its own ``forward``.
        """
        source, shape = self.source, tuple(x.shape[1:])
        if shape not in self._colour_scales:
            like, found = x[:1].detach(), None
            with torch.inference_mode(False), evaluating(self):
                if not (source.is_stock or wiring.is_passed_on(self.net, source.core, like)):
                    found = wiring.inner_statistics(self.net, like)
                self._colour_scales[shape] = found or (torch.zeros(shape[0]), torch.ones(shape[0]))
        mean, spread = (one.to(x)[:, None, None] for one in self._colour_scales[shape])
        return mean, spread

    def arrange(self, x: Tensor) -> Tensor:
        """Move a batch to the model's device, in the memory format that runs fastest."""
        x = moved(x, self.device)
        fast = x.ndim == 4 and self._may_reorder
        return x.contiguous(memory_format=fastest_layout(self.device)) if fast else x.contiguous()

    def accept(self, x: Tensor) -> Tensor:
        """Check a batch, and cast it to the model's floating-point type."""
        if not isinstance(x, Tensor):
            raise DataError(
                f"The model takes a batch as a tensor; got {type(x).__name__}. "
                "For files and PIL images, use model.predict or model.explain."
            )
        if x.ndim < 2 or x.shape[0] == 0:
            raise self._wrong_shape(x, "that is not a batch of one input or more")
        if self.source.is_stock:
            if x.ndim != 4 or x.shape[1] != self.source.input_channels():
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
        """Return a hash of the architecture and of every weight."""
        layers = [(name, type(part).__qualname__) for name, part in self.net.named_modules()]
        digest = hashlib.sha256(repr(layers).encode())
        for name, weight in weights_of(self.net).items():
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
