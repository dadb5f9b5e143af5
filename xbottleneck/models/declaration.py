"""How a model is run: what a user declares, and where each part of the set-up came from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from torch import Tensor, nn

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import plain, printable, quote_all, shape_text
from xbottleneck.models.preprocessing import OPEN, Decoding, Preprocessing
from xbottleneck.models.transform import Pipeline

DECLARED, STORED, FOUND, ASSUMED = "declared", "stored", "found", "assumed"
PREPROCESSING = tuple(one.name for one in dataclasses.fields(Preprocessing))
# What weights are called that came from no checkpoint file.
OWN_WEIGHTS = "the model's own"
UNCHECKED = "Unchecked: it was not run on labelled images."

PreprocessingLike: TypeAlias = Mapping[str, Any] | Callable[..., Any]


@dataclass(frozen=True)
class Origins:
    """What a backbone remembers of its set-up, beside the values themselves.

    Attributes:
        of: For each field of `Preprocessing`, ``weights``, ``classes`` and the decoding, whether it
            was declared by the user, stored with the model, found by the check, or only assumed.
        weights: What the weights are called.
        check: A sentence on what the check showed.
        is_settled: Whether the set-up is fixed, so that no later check may change it.
        reads_images: False if the model was trained on tensors, and nothing says how those were
            made from images.
        transform_input: That argument of a torchvision model that was built for a checkpoint, which
            does not record it. It is None for any other model.
    """

    of: Mapping[str, str] = field(default_factory=dict)
    weights: str = OWN_WEIGHTS
    check: str = UNCHECKED
    is_settled: bool = False
    reads_images: bool = True
    transform_input: bool | None = None

    def __getitem__(self, part: str) -> str:
        return self.of.get(part, ASSUMED)

    def updated(self, of: Mapping[str, str] | None = None, **changes: Any) -> Self:
        return dataclasses.replace(self, of={**self.of, **(of or {})}, **changes)


@dataclass(frozen=True, repr=False)
class Setup:
    """The set-up that a result was measured with. It prints as one line.

    Attributes:
        values: ``weights``, ``size``, ``resize``, ``statistics`` and ``classes``; and where they
            apply, ``transform_input``, ``crop``, ``interpolation``, ``channel_order``, ``decoding``
            and ``bit_depth``.
        origins: For each, ``"declared"``, ``"stored"``, ``"found"`` or ``"assumed"``.
        check: What the check showed, or why there was none.
    """

    values: Mapping[str, Any]
    origins: Mapping[str, str]
    check: str

    @classmethod
    def of(
        cls,
        pipeline: Pipeline | None,
        shape: Sequence[int],
        decoding: Decoding,
        origins: Origins,
        classes: Sequence[str],
    ) -> Self:
        """``pipeline`` is None if the inputs were tensors."""
        values: dict[str, Any] = {"weights": origins.weights}
        if origins.transform_input is not None:
            values["transform_input"] = origins.transform_input
        values |= _values(pipeline, shape) | _channel_order(pipeline, origins)
        reading = {"decoding": decoding.mode or "viewer", "bit_depth": decoding.bit_depth}
        values |= {
            name: value for name, value in reading.items() if pipeline and name in origins.of
        }
        values["classes"] = list(classes)
        fields = {"size": "input_size", "resize": "crop_mode", "crop": "crop_pct"}
        fields["statistics"] = "mean" if origins["mean"] != DECLARED else "std"
        sources = {name: origins[fields.get(name, name)] for name in values}
        if pipeline is None:
            sources |= dict.fromkeys(_values(None, shape), DECLARED)
        return cls(values, sources, origins.check)

    def to_dict(self) -> dict[str, Any]:
        parts = {n: {"value": value, "origin": self.origins[n]} for n, value in self.values.items()}
        return {**parts, "check": self.check, "text": str(self)}

    def __repr__(self) -> str:
        parts = [f"{_text(name, one)} ({self.origins[name]})" for name, one in self.values.items()]
        return printable(f"Set-up: {'; '.join(parts)}. {self.check}")


def _values(pipeline: Pipeline | None, shape: Sequence[int]) -> dict[str, Any]:
    if pipeline is None:
        return dict.fromkeys(("size", "resize", "statistics"), "as in the tensors")
    size = list(shape[1:])
    if isinstance(pipeline, Preprocessing):
        crop = {} if pipeline.crop_pct == 1 else {"crop": pipeline.crop_pct}
        values = {"size": size, "resize": pipeline.crop_mode, **crop}
        statistics = {"mean": list(pipeline.mean), "std": list(pipeline.std)}
        return {**values, "interpolation": pipeline.interpolation, "statistics": statistics}
    own, colours = f"by {pipeline.name}", pipeline.colours
    measured = colours and {"mean": list(colours.mean), "std": list(colours.std)}
    return {"size": size, "resize": own, "statistics": measured or own}


def _channel_order(pipeline: Pipeline | None, origins: Origins) -> dict[str, str]:
    """RGB goes without saying, unless the user said it."""
    if isinstance(pipeline, Preprocessing):
        order, is_said = pipeline.channel_order, origins["channel_order"] == DECLARED
        return {"channel_order": order} if is_said or order != "rgb" else {}
    order = pipeline.colours.channel_order if pipeline and pipeline.colours else "rgb"
    return {} if order == "rgb" else {"channel_order": order}


def numbers_text(values: Sequence[float]) -> str:
    """As ``--mean`` takes them."""
    texts = [f"{value:.4g}" for value in values]
    return ",".join(texts[:1] if len(set(texts)) == 1 else texts)


def _text(name: str, value: Any) -> str:
    if name == "classes":
        return f"class order {quote_all(value, 6) if value else 'by number'}"
    if isinstance(value, dict):
        return f"{name} mean {numbers_text(value['mean'])} and std {numbers_text(value['std'])}"
    if isinstance(value, list):
        return f"{name} {shape_text(value)}"
    return f"{name} {value:.4g}" if isinstance(value, float) else f"{plain(name)} {value}"


@dataclass(frozen=True)
class Checkpoint:
    """What a file held, beside the weights that are in the model.

    Attributes:
        name: The file's name, and the key of those weights if it has several sets.
        is_chosen: Whether the user named that key, or there was no choice.
        others: The other sets of weights, by such a name.
        classes: The class names that it stores.
        input_size: The side that its position embedding was made for.
        transform_input: The value that a torchvision model was built with, and its origin, if the
            architecture has that argument.
    """

    name: str
    is_chosen: bool = True
    others: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    input_size: int | None = None
    transform_input: tuple[bool, str] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Declaration:
    """The arguments of `declare`. None leaves a question to the library.

    Attributes:
        legacy: Makes the `Source` that reads the model as saved formats 1 and 2 did.
        unprobed: Read it as formats up to 5 did, since saved weights were fitted to that. The
            output of a module from no known library is its embedding, and a map may lie in one
            branch.
        preprocessing: Changes to the fields of `Preprocessing`; or, in place of those,
        transform: the user's own callable.
        inherited: The whole preprocessing of a saved or wrapped model, with its origins.
        layouts: Where each set of the checkpoint's weights lay, by its name: the keys of the dicts
            around it, and then the prefix of its own keys.
    """

    output: str | None = None
    many_labels: bool | None = None
    legacy: Callable[..., Any] | None = None
    unprobed: bool = False
    classes: Sequence[str] | None = None
    input_size: int | Sequence[int] | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    decoding: Decoding = OPEN
    check: bool = True
    checkpoint: Checkpoint | None = None
    inherited: tuple[Pipeline, Origins] | None = None
    layouts: Mapping[str, Sequence[Any]] = field(default_factory=dict)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def config(self) -> dict[str, Any]:
        """The part that a saved model does not hold elsewhere."""
        names = "output", "many_labels", "legacy", "unprobed", "check", "layouts"
        return {name: getattr(self, name) for name in names} | {"legacy": bool(self.legacy)}

    def with_preprocessing(
        self, input_size: int | Sequence[int] | None, given: PreprocessingLike | None
    ) -> Self:
        """A transform replaces all that was said of the pixels before; a dict adds to it."""
        if callable(given):
            return dataclasses.replace(
                self, input_size=input_size, preprocessing={}, transform=given, inherited=None
            )
        if not isinstance(given, Mapping | None):
            raise UsageError(
                "preprocessing must be a transform from a PIL image to a tensor, a transformers "
                f"processor or a dict; got {type(given).__name__}."
            )
        if given and self.transform is not None:
            raise UsageError(
                f"The model has a transform of your own, so {', '.join(given)} cannot be set too. "
                "Change the transform itself."
            )
        changes = {**self.preprocessing, **(given or {})}
        size = changes.pop("input_size", self.input_size)
        size = size if input_size is None else input_size
        return dataclasses.replace(self, input_size=size, preprocessing=changes)


class Declared(nn.Module):
    """A model with its declaration. Calling it calls the model."""

    def __init__(self, model: nn.Module, declaration: Declaration) -> None:
        super().__init__()
        self.model, self.declaration = model, declaration

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.model(*inputs, **options)
