"""Training a concept model: its stages, on features or on images."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.base import parallel
from xbottleneck.base.devices import choose_device
from xbottleneck.base.errors import NotApplicable, UsageError, blaming
from xbottleneck.base.seeding import seeded
from xbottleneck.base.text import quote
from xbottleneck.concepts import preparation
from xbottleneck.concepts.heads import Bottleneck
from xbottleneck.concepts.ignoring import HalfSwapped, Ignoring
from xbottleneck.concepts.loss import ConceptLoss
from xbottleneck.concepts.metrics.meaning import agreement, steered_share, unexplained
from xbottleneck.concepts.metrics.scores import MOST_TRAINING_ROWS, concept_accuracy, concept_counts
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.network import ConceptNetwork
from xbottleneck.concepts.objective import SCHEDULES, ConceptObjective
from xbottleneck.concepts.settings import ConceptSettings, takes_images
from xbottleneck.data.dataset import Data, training_rows
from xbottleneck.data.inputs import Augment
from xbottleneck.evaluation.plugin import label_f1
from xbottleneck.evaluation.trial import accuracy
from xbottleneck.labelling.checks import check_concepts
from xbottleneck.models.probing import evaluating
from xbottleneck.training.batches import FeatureBatches, InputBatches
from xbottleneck.training.loop import Stage, run_stage, training
from xbottleneck.training.settings import History


class Run:
    """One call of `fit`: its rows, their features, and the stages built on them."""

    def __init__(
        self,
        model: ConceptNetwork,
        data: Data,
        rows: dict[str, Tensor],
        loss: ConceptLoss,
        settings: ConceptSettings,
        features: dict[str, Tensor],
        original: dict[str, Tensor],
    ) -> None:
        """By split: the rows, any features that are known, and the logits to mimic, if any."""
        self.model, self.data, self.loss, self.settings = model, data, loss, settings
        self.rows, self._features, self._original = rows, features, original
        self.ignoring = Ignoring(model, data, rows["train"], settings) if settings.ignore else None
        self._swapped: dict[str, tuple[Tensor, Tensor]] = {}

    def features(self, split: str) -> Tensor:
        """Asked for only once the backbone has stopped changing."""
        if split not in self._features:
            # The validation split's accuracy is reported, so it must be the model's own.
            how = self.settings.cache, self.settings.progress, split != "train"
            self._features[split] = self.model.extract(self.data, self.rows[split], *how)
        return self._features[split]

    def _batches(self, split: str, size: int) -> FeatureBatches:
        rows, features = self.rows[split], self.features(split)
        if self.ignoring is not None:
            if split not in self._swapped:
                self._swapped[split] = self.ignoring.features(rows)
            rows, features = map(
                torch.cat, zip((rows, features), self._swapped[split], strict=True)
            )
        columns = [features, *([self._original[split]] if self._original else [])]
        return FeatureBatches(self.data, rows, size, split == "train", columns)

    def _inputs(self, split: str, size: int, augment: Augment | None) -> InputBatches:
        how = size, split == "train", self.model.backbone, augment, self.settings.workers
        if self.ignoring is None:
            return InputBatches(self.data, self.rows[split], *how)
        return HalfSwapped(self.data, self.rows[split], *how, self.ignoring)

    def on_features(self, name: str) -> Stage:
        head, (train, val) = self.model.head, self.rows.values()
        plan = self.settings.for_features(
            len(train), self.model.backbone, head.default_weight_decay
        )
        objective = ConceptObjective(self.loss, name, True, plan.dropout, self.data)
        weights = head.parameters() if objective.trains_concepts else head.class_parameters()
        self.model.requires_grad_(False)
        return Stage(
            name,
            objective,
            head,
            self._groups(weights, plan.learning_rate, plan.weight_decay),
            self._batches("train", plan.batch_size),
            self._batches("val", 1024) if len(val) else None,
            plan,
        )

    def on_inputs(self, name: str, augment: Augment | None) -> Stage:
        backbone, (train, val) = self.model.backbone, self.rows.values()
        plan = self.settings.for_finetuning(len(train), backbone)
        return Stage(
            name,
            ConceptObjective(self.loss, name, False, plan.dropout, self.data),
            self.model,
            [
                *self._groups(self.model.head.parameters(), plan.learning_rate, plan.weight_decay),
                *self._groups(
                    backbone.parameters(), plan.backbone_learning_rate, plan.weight_decay
                ),
            ],
            self._inputs("train", plan.batch_size, augment),
            self._inputs("val", plan.batch_size, None) if len(val) else None,
            plan,
        )

    def _groups(
        self, weights: Iterable[nn.Parameter], rate: float, decay: float
    ) -> list[dict[str, Any]]:
        """Biases and norms do not decay, nor does the class predictor of a concept head.

        It is the layers on the features that overfit. A predictor on a few concepts needs large
        weights to be sure of anything.
        """
        spared = set(self.model.head.predictor.parameters()) if self.model.concepts else set()
        trained = [weight.requires_grad_() for weight in weights if weight.is_floating_point()]
        decays = {
            weight: decay if weight.ndim > 1 and weight not in spared else 0.0 for weight in trained
        }
        return [
            {
                "params": [w for w in trained if decays[w] == amount],
                "lr": rate,
                "weight_decay": amount,
            }
            for amount in dict.fromkeys(decays.values())
        ]

    def calibrate(self) -> None:
        # Skipped where it does nothing, as after fine-tuning it costs a pass over the images.
        if type(self.model.head).calibrate is not Bottleneck.calibrate:
            with torch.no_grad(), evaluating(self.model):
                chunks = self.features("train").split(1024)
                self.model.head.calibrate(torch.cat([self.model.encode(c).logits for c in chunks]))

    def refine(self) -> None:
        model, rows = self.model, self.rows["train"]
        if type(model.head).refine is Bottleneck.refine:
            return
        chosen = torch.randperm(len(rows))[:MOST_TRAINING_ROWS].sort().values
        features = model.scaler(self.features("train")[chosen].to(model.scaler.mean))
        features = features if model.finder is None else model.finder.blocks(features)[:, 0]
        truth = self.data.labels[rows[chosen]], self.data.concept_values[rows[chosen]]
        with evaluating(model), blaming(f"The bottleneck {quote(model.kind)}"):
            model.head.refine(features, *(part.to(features.device) for part in truth))
        parallel.sync_weights(model.head)

    def summary(self) -> dict[str, Any]:
        """The figures that a model carries, so that an explanation can say how far to trust it."""
        if not len(self.rows["val"]):
            return {}
        model, how = self.model, (self.settings.cache, self.settings.progress)
        trial = Trial(model, self.data, self.rows["val"], self.features("val"), *how)
        trial.lend("train", self.rows["train"], self._features.get("train"))
        summary: dict[str, Any] = {"size": len(trial.labels)}
        measures = {"steerability": steered_share}
        measures |= (
            {"agreement": agreement, "unexplained": unexplained}
            if model.mimic
            else {"accuracy": accuracy}
        )
        for name, measure in measures.items():
            with suppress(NotApplicable):
                summary[name] = float(measure(trial))
        for breakdown in (
            concept_accuracy,
            concept_counts,
            *[label_f1] * (model.many_labels and not model.mimic),
        ):
            with suppress(NotApplicable):
                summary[breakdown.__name__] = breakdown(trial)
        if model.validation.get("model_labelled"):
            checks = check_concepts(
                model.concepts, trial.concept_probs, trial.concept_values, trial.units
            )
            summary["checks"] = checks.to_dict()
        return summary


def fit_concepts(model: ConceptNetwork, data: Data, settings: ConceptSettings) -> History:
    seed, finetune, schedule = settings.seed, settings.finetune, settings.schedule
    stages, published = SCHEDULES[schedule], settings.recipe == "published"
    if finetune and (model.mimic or model.places):
        raise UsageError(
            "mimic= and places= need a frozen backbone. Fine-tune a model from xb.wrap_classifier "
            "first, and wrap that."
        )
    aligned, device = preparation.adopt(model, data), choose_device(settings.device, model)
    train, val = training_rows(aligned, seed)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeded(seed, device))
        fresh, rows = not model.is_trained, {"train": train, "val": val}
        preparation.make_ready(model, aligned)
        stack.enter_context(_borrowed(model, device))
        # An unseeded backbone starts with other weights in each process.
        parallel.sync_weights(model)
        if model.places and fresh:
            preparation.fit_places(model, aligned, torch.cat([train, val]), settings)
        aligned, features, original = preparation.taught(model, aligned, rows, settings)
        settings = settings.for_incomplete(aligned, train, model)
        on_images, concept_weight = takes_images(model.backbone), settings.concept_weight
        if published and concept_weight is None and not on_images:
            concept_weight = min(model.head.default_concept_weight, 1.0)
        loss = ConceptLoss(
            model,
            concept_weight=concept_weight,
            randint=settings.randint,
            swap=settings.swap,
            recipe=settings.recipe,
            balance=settings.balance or ("ratio" if published and on_images else "none"),
            training_labels=aligned.labels[train],
            training_concepts=aligned.concept_values[train],
        )
        absent = preparation.absent_classes(model, aligned, train)
        untaught = preparation.check_supervision(loss, data, aligned, train, schedule)
        run = Run(model, aligned, rows, loss, settings, features, original)
        if not fresh:
            untaught = [name for name in untaught if name in model.validation.get("untaught", ())]
        # Only now, since the head that it starts from is part of a run's name.
        augment = settings.augmentation(aligned)
        about = (
            model.kind,
            model.options,
            model.places,
            model.mimic,
            getattr(augment, "__qualname__", type(augment)),
        )
        trainer = stack.enter_context(training(settings, model, model.backbone, aligned, *about))
        history, train_on = trainer.history, functools.partial(run_stage, trainer=trainer)
        carried = {"untaught": untaught, "model_labelled": _model_labelled(model, aligned, train)}
        carried |= {"absent_classes": absent} if absent else {}
        carried |= {"ignored": run.ignoring.names} if run.ignoring else {}
        try:
            if fresh and not finetune:
                model.scaler.fit(run.features("train"))
            train_on(run.on_inputs(stages[0], augment) if finetune else run.on_features(stages[0]))
            run.calibrate()
            for name in stages[1:]:
                train_on(run.on_features(name))
            run.refine()
        finally:
            # After an error too: an epoch of the last stage leaves a usable model.
            if fresh or history.best:
                model.mark_trained(not fresh or stages[-1] in history.best)
                model.classes_settled |= model.is_trained
                model.validation = carried
        model.validation |= run.summary()
    return history


def _model_labelled(model: ConceptNetwork, data: Data, rows: Tensor) -> list[str]:
    """The concepts that a model's labels have taught, in this run or an earlier one."""
    record, earlier = data.model_labels, model.validation.get("model_labelled", ())
    used = torch.zeros(len(data.concepts.slots)) if record is None else record.used[rows].any(0)
    return [n for n in data.concepts.names if n in earlier or used[data.concepts.span(n)].any()]


@contextmanager
def _borrowed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Move a model for training; give it back on its device with its flags, ready to evaluate."""
    home = next(model.parameters())
    home_device, home_dtype = home.device, home.dtype
    flags = [(weight, weight.requires_grad) for weight in model.parameters()]
    model.to(device).eval()
    if home_dtype in (torch.float16, torch.bfloat16):
        model.float()
    try:
        yield
    finally:
        for weight, flag in flags:
            weight.requires_grad_(flag)
        model.to(home_device, home_dtype).eval()
