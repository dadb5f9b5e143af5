"""What a user says about their model, where running it cannot tell."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Declaration:
    """The arguments of `declare`. None leaves a question to the library.

    Attributes:
        legacy: Read the model as saved formats 1 and 2 did, since their weights were fitted to
            that reading: anything but a bare timm model is a plain module, whose output is both
            its embedding and its logits.
    """

    output: str | None = None
    many_labels: bool | None = None
    legacy: bool = False
    classes: Sequence[str] | None = None
    input_size: int | Sequence[int] | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)

    def config(self) -> dict[str, Any]:
        """The part that a saved model does not hold elsewhere."""
        return {"output": self.output, "many_labels": self.many_labels, "legacy": self.legacy}


class Declared(nn.Module):
    """A model with its declaration. Calling it calls the model."""

    def __init__(self, model: nn.Module, declaration: Declaration) -> None:
        super().__init__()
        self.model, self.declaration = model, declaration

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self.model(*inputs, **options)
