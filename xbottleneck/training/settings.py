"""The settings that `fit` takes for every method, and the history that it returns."""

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
    """One pass over the training rows. Validation figures are None where labels are missing.

    For a debate, ``val_accuracy`` is the surrogate's agreement in the surrogate's stage, and
    faithfulness in the players' stages.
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
    """The record of a `fit`. ``len()`` counts epochs. Indexing or iterating gives each `Epoch`.

    Attributes:
        epochs: The epochs of all stages, in order.
        best: For each stage, the epoch whose weights were kept.
        seconds: The total time, including feature extraction.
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
        return asdict(self)

    def __repr__(self) -> str:
        kept = ", ".join(f"{stage} epoch {best.epoch}" for stage, best in self.best.items())
        return f"History({len(self)} epochs in {self.seconds:.0f} s; kept {kept})"


@dataclass(frozen=True)
class Plan:
    """The complete settings of one stage.

    Attributes:
        one_cycle: Use a one-cycle learning rate schedule instead of reducing the rate on plateaus.
        keep_last: Keep the last epoch's weights, for a loss that cannot choose the best epoch.
        optimizer: One of `OPTIMIZERS`.
        cut: The factor that reduces the rate on a plateau, and the epochs to wait before that. The
            default is 0.3, after a third of the patience.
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
    """The user's arguments to `fit`, with None for a default. Each method adds its own fields.

    A run resumes from a checkpoint only if the fields in the ``repr`` are unchanged.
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
        """Build from the keyword arguments of `fit`. None selects the default."""
        given = {name: value for name, value in given.items() if value is not None}
        check_options("fit for this model", cls, given)
        return cls(**given)

    def _for_plan(self) -> dict[str, Any]:
        given = {one.name: getattr(self, one.name, None) for one in fields(Plan)}
        return {name: value for name, value in given.items() if value is not None}

    def over(self, defaults: Plan) -> Plan:
        return replace(defaults, **self._for_plan())
