"""What `fit` hands back."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Epoch:
    """One pass over the training rows. Validation figures are None where labels are lacking.

    For a debate, ``val_accuracy`` is the surrogate's agreement in its stage, and faithfulness in
    the players' stages.
    """

    stage: str
    epoch: int
    train_loss: float
    val_loss: float | None
    val_accuracy: float | None
    val_concept_accuracy: float | None
    learning_rate: float


@dataclass(repr=False)
class History:
    """What `fit` did. ``len()`` counts epochs, and indexing or iterating gives `Epoch` records.

    Attributes:
        epochs: In order, over all stages.
        best: For each stage, the epoch whose weights were kept.
        seconds: How long it took, features included.
    """

    epochs: list[Epoch] = field(default_factory=list)
    best: dict[str, Epoch] = field(default_factory=dict)
    seconds: float = 0.0

    def __len__(self) -> int:
        return len(self.epochs)

    def __getitem__(self, index: int) -> Epoch:
        return self.epochs[index]

    def __iter__(self) -> Iterator[Epoch]:
        return iter(self.epochs)

    def to_dict(self) -> dict[str, Any]:
        return {
            "epochs": [asdict(epoch) for epoch in self.epochs],
            "best": {stage: asdict(epoch) for stage, epoch in self.best.items()},
            "seconds": self.seconds,
        }

    def __repr__(self) -> str:
        kept = ", ".join(f"{stage} epoch {best.epoch}" for stage, best in self.best.items())
        return f"History({len(self)} epochs in {self.seconds:.0f} s; kept {kept})"
