"""What a user says about their model, where running it cannot tell."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, TypeAlias

from torch import Tensor, nn

from xbottleneck.backbone.decoding import OPEN, Decoding
from xbottleneck.backbone.setup import Origins
from xbottleneck.backbone.transform import Pipeline
from xbottleneck.base.errors import UsageError

PreprocessingLike: TypeAlias = Mapping[str, Any] | Callable[..., Any]


@dataclass(frozen=True)
class Checkpoint:
    """What a file held, beside the weights that are in the model.

    Attributes:
        name: The file's name, and the key of those weights if it has several sets.
        is_chosen: Whether the user named that key, or there was no choice.
        others: The other sets of weights, by such a name.
        classes: The class names that it stores.
        input_size: The side that its position embedding was made for.
    """

    name: str
    is_chosen: bool = True
    others: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    classes: Sequence[str] | None = None
    input_size: int | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Declaration:
    """The arguments of `declare`. None leaves a question to the library.

    Attributes:
        legacy: Read the model as saved formats 1 and 2 did. See `sources.legacy`.
        preprocessing: Changes to the fields of `Preprocessing`; or, in place of those,
        transform: the user's own callable.
        inherited: The whole preprocessing of a saved or wrapped model, with its origins.
    """

    output: str | None = None
    many_labels: bool | None = None
    legacy: bool = False
    classes: Sequence[str] | None = None
    input_size: int | Sequence[int] | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    transform: Callable[..., Any] | None = None
    decoding: Decoding = OPEN
    check: bool = True
    checkpoint: Checkpoint | None = None
    inherited: tuple[Pipeline, Origins] | None = None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def config(self) -> dict[str, Any]:
        """The part that a saved model does not hold elsewhere."""
        return {name: getattr(self, name) for name in ("output", "many_labels", "legacy", "check")}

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
