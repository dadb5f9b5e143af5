"""The settings of `fit` for a concept model, with defaults that depend on data and backbone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from torch import Tensor

from xbottleneck.base.errors import UsageError, check_choice, check_count
from xbottleneck.concepts.loss import RECIPES, ConceptLoss, Rate
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import Augment
from xbottleneck.models import Backbone
from xbottleneck.models.probing import has_batch_norm
from xbottleneck.swaps.cue import CueLike, listed_cues
from xbottleneck.swaps.subject import SubjectLike
from xbottleneck.training.batches import flip_and_crop, flip_and_shift
from xbottleneck.training.settings import Plan, Settings

# The stages of each schedule.
SCHEDULES = {
    "joint": ("joint",),
    "sequential": ("concepts", "classes"),
    "independent": ("concepts", "classes from true concepts"),
}

# The plans of "Concept Embedding Models", for its generated tasks and for CUB.
_PUBLISHED_ON_VECTORS = Plan(500, 15, 256, 0.01, 0.01, 4e-5, 0.0, optimizer="adam", cut=(0.1, 10))
_PUBLISHED_ON_IMAGES = replace(_PUBLISHED_ON_VECTORS, epochs=300, batch_size=128, optimizer="sgd")

# Chosen on 200 species with a tenth of their attributes.
_FOR_INCOMPLETE: dict[str, Any] = {"concept_weight": 1.0, "weight_decay": 8.0, "dropout": 0.3}
_COMPLETE_ENOUGH, _WIDE = 0.75, 256


@dataclass(frozen=True)
class ConceptSettings(Settings):
    """The settings of `fit` for concept models and plain classifiers.

    Attributes:
        finetune: Train the model's copy of the backbone too. Otherwise its features are computed
            once and cached. The default is the value that the model was wrapped with.
        recipe: ``"published"`` takes each unset setting from "Concept Embedding Models": its
            optimiser, its loss weights, RandInt at 0.25 and no swap term.
        schedule: ``"joint"``; ``"sequential"`` (concepts, then classes from predicted concepts);
            or ``"independent"`` (concepts, then classes from true concepts).
        backbone_learning_rate: The backbone's learning rate when fine-tuning.
        dropout: The share of features hidden from the head in each step.
        concept_weight, randint, swap, balance: See `ConceptLoss`.
        augment: The augmentation for fine-tuning, or False for none. It maps one input (a PIL
            image, or a tensor for `load_tensors`) to a PIL image or a preprocessed tensor. By
            default images are flipped and shifted, and tensors are left alone. The published
            recipe flips and crops.
        ignore: Spurious cues that the model must not use, such as ``["background"]``. It then also
            trains on images that have those cues from other images. Give names, or your own cues.
        subject: Where the subject is, for ``ignore``. See `audit`.
        workers: The number of processes that decode and augment when fine-tuning, or 0 for none.
            By default it is chosen for speed. Outside Linux they are threads. Results do not vary.
    """

    finetune: bool = False
    recipe: str = "default"
    schedule: str = "joint"
    backbone_learning_rate: float | None = None
    dropout: float | None = None
    concept_weight: float | None = None
    randint: Rate | None = None
    swap: float | None = None
    balance: str | None = None
    augment: Augment | bool | None = field(default=None, repr=False)
    ignore: CueLike | Iterable[CueLike] = ()
    subject: SubjectLike = "auto"
    workers: int | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "ignore", listed_cues(self.ignore))
        check_choice("schedule", self.schedule, SCHEDULES)
        check_count("workers", self.workers or 0, 0)
        check_choice("recipe", self.recipe, RECIPES)
        if self.augment and not self.finetune:
            raise UsageError("augment needs finetune=True: a frozen backbone sees each image once.")
        if not (self.augment is None or isinstance(self.augment, bool) or callable(self.augment)):
            raise UsageError(f"augment must be a function, or False; got {self.augment!r}.")

    def for_incomplete(self, data: Data, rows: Tensor, model: ConceptNetwork) -> Self:
        """Regularise a CEM on frozen features more, if its concepts do not determine the class.

        Its embeddings must then carry the class, and they overfit under the usual defaults.
        """
        is_usual = self.recipe == "default" and not (self.finetune or model.mimic)
        is_wide = takes_images(model.backbone) and (model.backbone.width or 0) >= _WIDE
        if not (is_usual and is_wide and model.head.default_swap):
            return self
        if completeness(data, rows) >= _COMPLETE_ENOUGH:
            return self
        unset = {n: value for n, value in _FOR_INCOMPLETE.items() if getattr(self, n) is None}
        return replace(self, **unset)

    def loss_for(self, model: ConceptNetwork, data: Data, train: Tensor) -> ConceptLoss:
        is_published, on_images = self.recipe == "published", takes_images(model.backbone)
        weight = self.concept_weight
        if is_published and weight is None and not on_images:
            weight = min(model.head.default_concept_weight, 1.0)
        return ConceptLoss(
            model,
            concept_weight=weight,
            randint=self.randint,
            swap=self.swap,
            recipe=self.recipe,
            balance=self.balance or ("ratio" if is_published and on_images else "none"),
            training_labels=data.labels[train],
            training_concepts=data.concept_values[train],
        )

    def augmentation(self, data: Data) -> Augment | None:
        if self.augment is None or self.augment is True:
            usual = flip_and_crop if self.recipe == "published" else flip_and_shift
            return None if data.inputs.tensor_shape else usual
        return self.augment or None

    def for_features(
        self, rows: int, backbone: Backbone, decay: float | tuple[float, float]
    ) -> Plan:
        if isinstance(decay, tuple):
            decay = float(np.interp(rows, (1000, 6000), decay))
        return self._as_published(backbone) or self.over(_head_plan(rows, backbone, decay))

    def _as_published(self, backbone: Backbone) -> Plan | None:
        if self.recipe != "published":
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
        is_delicate = backbone.source.is_known and not has_batch_norm(backbone.net)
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


def completeness(data: Data, rows: Tensor) -> float:
    """The accuracy of the best lookup from true concepts to the class; 1 if it is undefined."""
    labels, values = data.labels[rows], data.concept_values[rows]
    known = data.task.is_known(labels) & ~values.isnan().any(1)
    if labels.ndim > 1 or not known.any():
        return 1.0
    kinds = values[known].unique(dim=0, return_inverse=True)[1]
    return float(pd.crosstab(kinds.numpy(), labels[known].numpy()).max(axis=1).sum() / len(kinds))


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
