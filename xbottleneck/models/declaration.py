"""What the user declares about a model, and where each of its settings came from."""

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
# The name of weights that did not come from a checkpoint file.
OWN_WEIGHTS = "the model's own"
UNCHECKED = "Unchecked: it was not run on labelled images."

PreprocessingLike: TypeAlias = Mapping[str, Any] | Callable[..., Any]


@dataclass(frozen=True)
class Origins:
    """Where a backbone's weights, class names and preprocessing settings came from.

    Attributes:
        of: Maps each setting to its origin: declared by the user, stored with the model, found by
            the preprocessing check, or assumed.
        weights: The name of the weights.
        check: A sentence that reports the result of the preprocessing check.
        is_settled: Whether the settings are final, so that no later check may change them.
        reads_images: False if the model was trained on tensors with unknown preprocessing.
        transform_input: The value of torchvision's argument of that name, which checkpoints do not
            record. It is None unless such a model was built from a checkpoint.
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
    """The weights, preprocessing and class order behind a result. It prints as one line.

    Attributes:
        values: The settings, by name. They always include ``weights``, ``size``, ``resize``,
            ``statistics`` and ``classes``. They may include ``transform_input``, ``crop``,
            ``interpolation``, ``channel_order``, ``decoding`` and ``bit_depth``.
        origins: Each setting's origin: ``"declared"``, ``"stored"``, ``"found"`` or ``"assumed"``.
        check: The result of the preprocessing check, or the reason that it did not run.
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
        """Collect the settings. ``pipeline`` is None if the inputs were tensors."""
        values: dict[str, Any] = {"weights": origins.weights}
        if origins.transform_input is not None:
            values["transform_input"] = origins.transform_input
        values |= _values(pipeline, shape)
        # RGB is the default, so it is shown only if the user declared it.
        is_declared = isinstance(pipeline, Preprocessing) and origins["channel_order"] == DECLARED
        if pipeline and (is_declared or pipeline.channel_order != "rgb"):
            values["channel_order"] = pipeline.channel_order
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

    @property
    def warning(self) -> str:
        """What was assumed or is in doubt, and could make a result wrong. It is usually empty."""
        assumed = [_text(n, one) for n, one in self.values.items() if self.origins[n] == ASSUMED]
        if assumed and not self.check.startswith("Its head is trained"):
            return printable(
                f"The results rest on assumed settings: {'; '.join(assumed)}. {self.check}"
            )
        # The check's sentence ends with its accuracy, unless it adds a doubt.
        return str(self) if "correct. " in self.check else ""

    def __repr__(self) -> str:
        parts = [f"{_text(name, one)} ({self.origins[name]})" for name, one in self.values.items()]
        return printable(f"Preprocessing: {'; '.join(parts)}. {self.check}")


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


def numbers_text(values: Sequence[float]) -> str:
    """Format one number for each channel, in the form that ``--mean`` takes."""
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
    """What a checkpoint file held, apart from the weights that were loaded.

    Attributes:
        name: The file's name, with the key of the loaded weights if it has several sets.
        is_chosen: Whether the user named that key, or the file has only one set.
        others: The other sets of weights, by name.
        classes: The class names in the file.
        input_size: The image side that the position embedding was made for.
        transform_input: The value and the origin of torchvision's argument, if the model takes it.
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
    """The arguments of `declare`. A value of None is worked out from the model.

    Attributes:
        legacy: Builds the `Source` that reads the model as saved formats 1 and 2 did.
        unprobed: Read the model as formats up to 5 did, since their saved heads depend on that. A
            plain module's output is then its embedding, and a feature map may lie in one branch.
        preprocessing: Changes to the fields of `Preprocessing`.
        transform: The user's own transform, which is used in place of ``preprocessing``.
        inherited: The preprocessing of a saved or wrapped model, with its origins.
        layouts: The location of each set of weights in the checkpoint. Each is a list of the keys
            of the enclosing dicts, followed by the prefix of the weights' own keys.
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
        """Return the fields that a saved model does not store elsewhere."""
        names = "output", "many_labels", "legacy", "unprobed", "check", "layouts"
        return {name: getattr(self, name) for name in names} | {"legacy": bool(self.legacy)}

    def with_preprocessing(
        self, input_size: int | Sequence[int] | None, given: PreprocessingLike | None
    ) -> Self:
        """Return a copy. A transform replaces the earlier preprocessing, and a dict updates it."""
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
