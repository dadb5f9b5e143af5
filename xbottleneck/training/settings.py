"""The optimiser's settings, and the defaults that follow from the data and the backbone."""

import math
from dataclasses import dataclass, fields, replace

import numpy as np

from xbottleneck.backbone import Backbone
from xbottleneck.backbone.families import has_batch_norm
from xbottleneck.checks import check_choice, check_count, check_number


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
# "Concept Embedding Models": for its generated tasks, and for CUB.
_PUBLISHED_ON_VECTORS = Plan(500, 15, 256, 0.01, 0.01, 4e-5, 0.0, optimizer="adam", cut=(0.1, 10))
_PUBLISHED_ON_IMAGES = replace(_PUBLISHED_ON_VECTORS, epochs=300, batch_size=128, optimizer="sgd")


@dataclass(frozen=True)
class Settings:
    """What the user chose; None where they left it to us."""

    epochs: int | None
    patience: int | None
    batch_size: int | None
    learning_rate: float | None
    backbone_learning_rate: float | None
    weight_decay: float | None
    dropout: float | None
    optimizer: str | None = None
    published: bool = False

    def __post_init__(self) -> None:
        for name, value in self._chosen().items():
            if name in ("epochs", "patience", "batch_size"):
                check_count(name, value)
            elif name == "optimizer":
                check_choice(name, value, OPTIMIZERS)
            else:
                check_number(name, value, 0, 0.95 if name == "dropout" else math.inf)

    def _chosen(self) -> dict[str, float]:
        given = {field.name: getattr(self, field.name) for field in fields(self)}
        del given["published"]
        return {name: value for name, value in given.items() if value is not None}

    def over(self, defaults: Plan) -> Plan:
        return replace(defaults, **self._chosen())  # type: ignore[arg-type]

    def for_features(
        self, rows: int, backbone: Backbone, decay: float | tuple[float, float]
    ) -> Plan:
        if isinstance(decay, tuple):
            decay = float(np.interp(rows, (1000, 6000), decay))
        return self._as_published(backbone) or self.over(_head_plan(rows, backbone, decay))

    def _as_published(self, backbone: Backbone) -> Plan | None:
        if not self.published:
            return None
        return self.over(_PUBLISHED_ON_IMAGES if takes_images(backbone) else _PUBLISHED_ON_VECTORS)

    def for_finetuning(self, rows: int, backbone: Backbone) -> Plan:
        if published := self._as_published(backbone):
            return published
        if not takes_images(backbone):
            # A network on vectors is as cheap as a head, and usually starts from nothing.
            plan = replace(_head_plan(rows, backbone, 0.0), weight_decay=0.01, dropout=0.0)
            return self.over(plan)
        batch_size = self.batch_size or 32
        epochs = self.epochs or min(max(math.ceil(800 * batch_size / rows), 6), 30)
        # Without batch norm (ViT, ConvNeXt, VGG), a rate that suits a ResNet wrecks the weights.
        is_delicate = backbone.is_timm and not has_batch_norm(backbone.net)
        plan = Plan(
            epochs=epochs,
            patience=epochs,
            batch_size=batch_size,
            learning_rate=2e-3,
            backbone_learning_rate=5e-5 if is_delicate else 1e-3,
            weight_decay=0.05,
            dropout=0.0,
            one_cycle=True,
        )
        return self.over(plan)


def takes_images(backbone: Backbone) -> bool:
    return len(backbone.input_shape or ()) >= 3


def _head_plan(rows: int, backbone: Backbone, decay: float) -> Plan:
    # Hundreds of features invite overfitting. With only a few, each is needed in full.
    restraint = min((backbone.width or 0) / 512, 1.0) ** 2
    return Plan(
        epochs=200,
        patience=10,
        # A small data set still gets enough steps in an epoch for patience to mean something.
        batch_size=min(max(rows // 16, 4), 128),
        learning_rate=4e-3,
        backbone_learning_rate=4e-3,
        weight_decay=decay * restraint,
        dropout=0.1 * restraint,
    )
