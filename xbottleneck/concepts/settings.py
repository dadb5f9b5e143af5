"""The settings of `fit` for a concept model, with defaults that depend on data and backbone."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from torch import Tensor

from xbottleneck.base.errors import UsageError, check_choice, check_count
from xbottleneck.concepts.heads import Bottleneck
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

# The widths of features that are denoised. Fewer hardly overfit, and more are too slow to whiten.
_DENOISED_WIDTHS = range(256, 4097)
# Denoising gains points with about 25 rows for each class, and nothing with 300.
_FEW_ROWS_A_CLASS = 100
_SWAPS_A_STEP = 32
# A narrow head's steps are cheap, and it needs more of them.
_DENOISED_STEPS, _WIDTH_TIMES_STEPS = (600, 1200), 10**6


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
        denoise: Whiten frozen features, and train in one short cycle with their noise added. By
            default it is on for a head that overfits easily, such as a CEM, on 256 or more features
            and with under 100 training inputs for each class.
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
    denoise: bool | None = None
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

    def resolved_for(self, model: ConceptNetwork, rows: int) -> Self:
        """The same settings, with ``denoise`` decided."""
        is_possible = self.recipe == "default" and not (self.finetune or model.places)
        if self.denoise and not is_possible:
            raise UsageError(
                "denoise=True needs a frozen backbone, the default recipe and no places."
            )
        if self.denoise is not None:
            return self
        if model.is_trained:
            return replace(self, denoise=is_possible and model.scaler.whitener is not None)
        sizes = model.backbone.width or 0, model.num_classes + len(model.concepts.slots)
        is_affordable = sizes[0] in _DENOISED_WIDTHS and sizes[1] < _DENOISED_WIDTHS.stop
        is_useful = model.head.default_denoise and rows < _FEW_ROWS_A_CLASS * model.num_classes
        return replace(self, denoise=is_possible and is_affordable and is_useful)

    def loss_for(self, model: ConceptNetwork, data: Data, train: Tensor) -> ConceptLoss:
        is_published, on_images = self.recipe == "published", takes_images(model.backbone)
        weight = self.concept_weight
        if is_published and weight is None and not on_images:
            weight = min(model.head.default_concept_weight, 1.0)
        if self.denoise and weight is None:
            weight = 3 * model.head.default_concept_weight
        loss = ConceptLoss(
            model,
            concept_weight=weight,
            randint=self.randint,
            swap=self.swap,
            recipe=self.recipe,
            balance=self.balance or ("ratio" if is_published and on_images else "none"),
            training_labels=data.labels[train],
            training_concepts=data.concept_values[train],
        )
        if self.denoise:
            loss.randint_power = 3 if self.randint is None else 1
            loss.swap_stride = max((self.batch_size or _batch_size(len(train))) // _SWAPS_A_STEP, 1)
        return loss

    def augmentation(self, data: Data) -> Augment | None:
        if self.augment is None or self.augment is True:
            usual = flip_and_crop if self.recipe == "published" else flip_and_shift
            return None if data.inputs.tensor_shape else usual
        return self.augment or None

    def for_features(self, rows: int, backbone: Backbone, head: Bottleneck) -> Plan:
        decay = head.default_weight_decay
        if self.denoise:
            return self.over(self._denoised_plan(rows, head.code_width))
        if isinstance(decay, tuple):
            decay = float(np.interp(rows, (1000, 6000), decay))
        return self._as_published(backbone) or self.over(_head_plan(rows, backbone, decay))

    def _denoised_plan(self, rows: int, width: int) -> Plan:
        """One cycle, which never stops early. Its numbers were chosen on 200 species."""
        batch_size = self.batch_size or _batch_size(rows)
        steps = float(np.clip(_WIDTH_TIMES_STEPS / width, *_DENOISED_STEPS))
        epochs = self.epochs or min(max(round(steps * batch_size / rows), 5), 50)
        plan = Plan(epochs, epochs, batch_size, 8e-3, 8e-3, 1.0, 0.0, one_cycle=True)
        # The validation loss can be lowest in mid-cycle, before the head follows corrections.
        return replace(plan, keep_last=self.patience is None)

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


def takes_images(backbone: Backbone) -> bool:
    return len(backbone.input_shape or ()) >= 3


def _batch_size(rows: int) -> int:
    """A small data set still gets enough steps in an epoch for patience to mean something."""
    return min(max(rows // 16, 4), 128)


def _head_plan(rows: int, backbone: Backbone, decay: float) -> Plan:
    # Hundreds of features invite overfitting. With only a few, each is needed in full.
    restraint = min((backbone.width or 0) / 512, 1.0) ** 2
    return Plan(
        epochs=200,
        patience=10,
        batch_size=_batch_size(rows),
        learning_rate=4e-3,
        backbone_learning_rate=4e-3,
        weight_decay=decay * restraint,
        dropout=0.1 * restraint,
    )
