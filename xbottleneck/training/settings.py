"""What `fit` takes for every method, and what it hands back."""

import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from xbottleneck.base.devices import DeviceLike
from xbottleneck.base.errors import (
    check_choice,
    check_count,
    check_number,
    check_options,
    check_seed,
)
from xbottleneck.features.cache import CacheLike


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


@dataclass(frozen=True)
class Plan:
    """Every setting of one stage.

    Attributes:
        one_cycle: Warm the rate up and anneal it over all epochs, rather than cut it on plateaus.
        keep_last: Keep the last epoch's weights, for a loss that does not rank them.
        optimizer: One of `OPTIMIZERS`.
        cut: The factor by which a plateau cuts the rate, and after how many epochs; by default
            0.3, after a third of the patience.
    """

    epochs: int
    patience: int
    batch_size: int
    learning_rate: float
    backbone_learning_rate: float
    weight_decay: float
    dropout: float
    one_cycle: bool = False
    keep_last: bool = False
    optimizer: str = "adamw"
    cut: tuple[float, int] | None = None


OPTIMIZERS = ("adamw", "adam", "sgd")


@dataclass(frozen=True)
class Settings:
    """What the user passed to `fit`; None where they left it to us. Each method adds its own.

    Whatever shows in the ``repr`` is part of the name under which a run is resumed.
    """

    seed: int = 0
    epochs: int | None = None
    patience: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    optimizer: str | None = None
    on_epoch: Callable[[Epoch], object] | None = field(default=None, repr=False)
    cache: CacheLike = field(default=True, repr=False)
    resume: CacheLike | None = field(default=None, repr=False)
    log_dir: str | os.PathLike[str] | None = field(default=None, repr=False)
    progress: bool = field(default=True, repr=False)
    device: DeviceLike = field(default="auto", repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "seed", check_seed(self.seed))
        for name, value in self._for_plan().items():
            if name in ("epochs", "patience", "batch_size"):
                check_count(name, value)
            elif name == "optimizer":
                check_choice(name, value, OPTIMIZERS)
            else:
                check_number(name, value, 0, 0.95 if name == "dropout" else math.inf)

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From the keywords of `fit`. None asks for the default."""
        given = {name: value for name, value in given.items() if value is not None}
        check_options("fit for this model", cls, given)
        return cls(**given)

    def _for_plan(self) -> dict[str, Any]:
        given = {one.name: getattr(self, one.name, None) for one in fields(Plan)}
        return {name: value for name, value in given.items() if value is not None}

    def over(self, defaults: Plan) -> Plan:
        return replace(defaults, **self._for_plan())
