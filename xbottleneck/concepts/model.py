"""Concept models and plain classifiers, and the functions that wrap a user's model as one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self, TypeVar

import torch
from torch import nn

from xbottleneck.base import registry
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import StorageError, UsageError, check_seed
from xbottleneck.base.registry import ChoiceLike
from xbottleneck.base.text import quote
from xbottleneck.concepts.analyses.common import require_concept_model
from xbottleneck.concepts.explain import ExplainSettings, explain_image, explain_images
from xbottleneck.concepts.exporting import concepts_to_onnx
from xbottleneck.concepts.fit import fit_concepts
from xbottleneck.concepts.heads import Plain, PredictorLike
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.concepts.places import PlacesLike
from xbottleneck.concepts.report import ConceptSection
from xbottleneck.concepts.settings import ConceptSettings
from xbottleneck.concepts.stages import fit_propagation
from xbottleneck.concepts.state import RecordedNetwork
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import Data, training_rows
from xbottleneck.data.interventions import Intervention
from xbottleneck.data.schema import Concept, Concepts, ConceptsLike
from xbottleneck.evaluation.explanations import ExplainOptions, is_many
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.features.cache import CacheLike
from xbottleneck.models import Backbone
from xbottleneck.models.declaration import Declared, PreprocessingLike, Setup
from xbottleneck.models.probing import probe_input
from xbottleneck.models.sources import unwrap
from xbottleneck.models.task import (
    ClassesLike,
    Task,
    binary_names,
    class_names,
    find_class,
    find_label,
    task_of,
)
from xbottleneck.models.wrapped import Saveable, Saved, WrappedModel, as_model
from xbottleneck.setup_check.check import check_setup
from xbottleneck.swaps.audited import AuditLike, require_audit
from xbottleneck.training.settings import History


class ConceptModel(RecordedNetwork):
    """A classifier that predicts through concepts. Make one with `wrap_with_cem` or `load`.

    Attributes:
        concepts: The model's concepts. ``concepts.slots`` names the k columns.
        classes: The class names.
        many_labels: Whether the model is multi-label. The classes are then the labels, and each
            logit goes through a sigmoid.
        places: The concepts that are read at each place.
        propagates: Whether a correction also updates the other concepts by default.
        mimic: Whether it is trained on the wrapped classifier's predictions.
        kind: The name that its head is registered under.
        backbone: A copy of the wrapped model.
        head: The `Bottleneck`.
    """

    settings_type = ConceptSettings
    saved_as = "concepts"

    @property
    def trial_type(self) -> type[Trial]:
        traits = {"labels": self.many_labels, "places": self.places, "mimic": self.mimic}
        traits |= {"model_labels": self.validation.get("model_labelled")}
        kinds = (*Trial.kinds, *(name for name, has in traits.items() if has))
        subject = f"this concept model or plain classifier, with {self.task.description}"
        return type("Trial", (Trial,), {"kinds": kinds, "subject": subject})

    def mark(self, audit: AuditLike) -> None:
        """Record which concepts an audit found to depend on a cue, so that explanations say so.

        The marks are saved with the model. They are dropped when it is trained again.
        """
        if not require_audit(audit).classifier.has_weights_of(self):
            raise UsageError("This audit is of another model. Audit this one.")
        self.validation = self.validation | {"follows": audit.follows}

    def explain(
        self,
        image: Any,
        intervene: Intervention | None = None,
        *,
        rival: str | int | None = None,
        propagate: bool | None = None,
        label: str | int | None = None,
        maps: bool = True,
        policy: ChoiceLike | None = "expected_change",
        by: str = "group",
        batch_size: int = 32,
        device: DeviceLike = "auto",
        progress: bool = True,
    ) -> Any:
        """Explain a prediction by each concept's value, effect, contribution and heat map.

        One image gives an `Explanation`. A folder or a list gives `Explanations`.

        Args:
            image: A path, a PIL image, one preprocessed tensor, a list of those, or a folder.
            intervene: Interventions (corrections to concepts), as for `predict`.
            rival: The class to set the reasons against, by name or index. By default it is the
                runner-up, which is also used for an image that is predicted as the rival.
            propagate: As for `predict`.
            label: The multi-label output to explain, by name or index. By default the likeliest.
            maps: False to skip the heat maps.
            policy: The policy that chooses the next question, from ``xb.available("policies")``.
                None skips the question and the search for a counterfactual.
            by: Whether the next question is about a ``"group"`` or a ``"concept"``.
            batch_size: How many images of a folder or a list the backbone takes at once.
            device: Where a folder or a list runs. One image runs wherever the model is.
            progress: Show a progress bar for a folder or a list, on standard error.
        """
        self.require_trained("explain")
        index = None if label is None else find_label(label, self.classes, self.task)
        against = None if rival is None else find_class(rival, self.classes)
        wanted = ExplainSettings(maps, policy, by, index, against, self.propagation(propagate))
        if not is_many(image):
            return explain_image(self, image, intervene, wanted)
        with placed(self, device):
            return explain_images(self, image, intervene, wanted, batch_size, progress)

    def fit_propagation(
        self,
        data: DataLike,
        *,
        seed: int = 0,
        cache: CacheLike = True,
        progress: bool = True,
        device: DeviceLike = "auto",
    ) -> bool:
        """Learn which concepts go together, so that a correction can update the others.

        `fit` does this itself. Call it after your own training loop, or on a model that an earlier
        version saved. No weight of the head or the backbone changes.

        Args:
            data: The labels of its training split are counted. Its validation split decides
                whether propagation is on by default.
            seed, cache, progress, device: As for `fit`.

        Returns:
            `propagates`: whether validation showed a gain in accuracy.
        """
        require_concept_model(self)
        data = as_data(data, "train", progress=progress).read_by(self.backbone)
        with placed(self, device), torch.inference_mode(False):
            train, val = training_rows(data, check_seed(seed))
            trial = Trial.of(self, data, val, seed, cache, progress)
            trial.lend("train", train, None)
            fit_propagation(trial)
        return self.propagates

    def explain_with(self, image: Any, asked: ExplainOptions) -> Any:
        given = dict(_correction(text, self.concepts) for text in asked.corrections)
        names = ("rival", "label", "maps", "policy", "batch_size", "device")
        return self.explain(image, given or None, **{name: getattr(asked, name) for name in names})

    def train_on(self, data: Data, settings: ConceptSettings) -> History:
        backbone = self.backbone
        if self.is_trained:
            backbone.origins = backbone.origins.updated(is_settled=True)
        own = self.classes if self.mimic else backbone.source.class_names() or []
        how = settings.device, settings.progress
        names, _ = check_setup(backbone, own, data, *how, keeps_head=self.mimic)
        self.classes = names if self.mimic else self.classes
        return fit_concepts(self, data.read_by(backbone), settings)

    def setup_for(self, on_tensors: bool) -> Setup:
        return self.backbone.setup(self.classes, on_tensors, own_head=self.mimic)

    def section(self, request: ReportRequest) -> Section:
        return ConceptSection(request, self)

    def to_onnx(self, corrections: bool) -> bytes:
        self.require_trained("export")
        return concepts_to_onnx(self, corrections)

    def _package(self) -> str:
        return registry.installed().get("bottlenecks", self.kind).package

    def config(self) -> dict[str, Any]:
        template = self.predictor_template
        return {
            "model": self.saved_as,
            **self._schema,
            "places": self.places,
            "mimic": self.mimic,
            "head": {
                "kind": self.kind,
                "package": self._package(),
                "options": self.options,
                "predictor": "custom" if callable(template) else template,
            },
            "trained": self.is_trained,
            "validation": self.validation,
        }

    def unsaved(self) -> list[str]:
        if not callable(self.predictor_template):
            return []
        return [
            "The predictor's weights are saved but not its code, so xb.load will need predictor=."
        ]

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        head, holder = config["head"], f"The model in {saved.folder} has"
        if saved.predictor is None and head["predictor"] == "custom":
            raise StorageError(
                f"{holder} a custom class predictor. Pass it again: xb.load(path, predictor=...)."
            )
        registry.require_saved("bottlenecks", head["kind"], head["package"], f"{holder} the head")
        return cls(
            saved.backbone,
            Concepts([Concept(**concept) for concept in config["concepts"]]),
            [str(name) for name in config["classes"]],
            head["kind"],
            head["options"],
            head["predictor"] if saved.predictor is None else saved.predictor,
            config["classes_settled"],
            config["places"],
            config["mimic"],
            task_of(config["many_labels"]),
        )

    def restore(self, config: dict[str, Any]) -> None:
        self.mark_trained(config["trained"])
        self.validation = dict(config["validation"])
        self.task = task_of(config["many_labels"])
        self.eval()


class Classifier(ConceptModel):
    """A linear head on a backbone, with no concepts. Make one with `wrap_classifier`."""

    saved_as = "classifier"

    def __init__(
        self, backbone: Backbone, classes: Sequence[str], settled: bool, task: Task | None = None
    ) -> None:
        super().__init__(backbone, Concepts(), classes, "plain", {}, None, settled, task=task)

    def _factory(self) -> Callable[..., Any]:
        return Plain

    def _package(self) -> str:
        return "xbottleneck"

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        classes = [str(name) for name in config["classes"]]
        return cls(saved.backbone, classes, config["classes_settled"])


_Model = TypeVar("_Model", bound=ConceptModel)


def _correction(text: str, concepts: Concepts) -> tuple[str, str]:
    # Either side may have an "=" of its own.
    cuts = [(text[:at], text[at + 1 :]) for at, letter in enumerate(text) if letter == "="]
    if not cuts or not cuts[0][1].strip():
        raise UsageError(f"A correction is written CONCEPT=VALUE; got {quote(text)}.")
    return next((cut for cut in reversed(cuts) if cut[0] in concepts), cuts[-1])


def wrap_with_bottleneck(
    timm_model: nn.Module,
    concepts: ConceptsLike,
    kind: str,
    *,
    classes: ClassesLike | None = None,
    predictor: PredictorLike | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
    places: PlacesLike | None = None,
    mimic: bool = False,
    finetune: bool = False,
    many_labels: bool = False,
    **options: Any,
) -> ConceptModel:
    """Put a concept head on a copy of a model. The original model is not changed.

    The result is in training mode, as any new module is.

    Args:
        timm_model: A model from timm, torchvision or transformers, which may be inside a module of
            your own. Any other module that gives one vector for each input also works.
        concepts: A list of names (binary), a dict of name to values (categorical), a count, or
            ``data.concepts``.
        kind: One of ``xb.available("bottlenecks")``.
        classes: The class names, or their count. Without them the model starts with the wrapped
            model's count, and the first `fit` takes them from the data.
        predictor: Replaces the linear class layer. Give a list of hidden sizes, a module, or a
            function ``(in_features, n_classes) -> nn.Module``.
        input_size: Replaces the model's own input size. Give one side, or height and width.
        preprocessing: Your transform, or a dict of changes, as for `declare`.
        places: A dict of place to concepts or groups, such as ``{"beak": ["bill_shape"]}``. Each
            concept is read only at its place, which `fit` learns to find from the data's points.
        mimic: Train on the wrapped classifier's predictions instead of class labels.
        finetune: Leave the backbone trainable, in your own loop and in `fit`. Layers that you have
            frozen stay so in your own loop. By default all of it is frozen, batch norm included.
        many_labels: Make it multi-label, for your own loop. `fit` takes this from the data.
        options: The head's own options, such as ``embedding_size``.
    """
    schema = Concepts(concepts)
    if not schema:
        raise UsageError(
            "There are no concepts to predict through. Give load_images a table with concept "
            "columns, or use xb.wrap_classifier for a plain head."
        )
    with torch.inference_mode(False):
        backbone = _backbone(timm_model, input_size, preprocessing, mimic)
        if mimic:
            names = _own_classes(timm_model, backbone, classes)
        else:
            names = _classes(backbone, classes)
        settled, task = classes is not None or mimic, task_of(many_labels)
        model = ConceptModel(
            backbone, schema, names, kind, options, predictor, settled, places, bool(mimic), task
        )
        return _unfrozen(model, timm_model) if finetune else model


def wrap_with_cem(
    timm_model: nn.Module,
    concepts: ConceptsLike,
    *,
    classes: ClassesLike | None = None,
    embedding_size: int = 16,
    places: PlacesLike | None = None,
    mimic: bool = False,
    finetune: bool = False,
    **options: Any,
) -> ConceptModel:
    """Put a concept embedding head on a copy of a model: `wrap_with_bottleneck` with ``"cem"``.

    Args:
        embedding_size: m, the length of each concept's embedding.
    """
    options |= {"places": places, "mimic": mimic, "finetune": finetune}
    return wrap_with_bottleneck(
        timm_model, concepts, "cem", classes=classes, embedding_size=embedding_size, **options
    )


def wrap_classifier(
    timm_model: nn.Module,
    *,
    classes: ClassesLike | None = None,
    input_size: int | Sequence[int] | None = None,
    preprocessing: PreprocessingLike | None = None,
    finetune: bool = False,
    many_labels: bool = False,
) -> Classifier:
    """Put a plain linear head on a copy of a model. The arguments are `wrap_with_bottleneck`'s."""
    with torch.inference_mode(False):
        backbone = _backbone(timm_model, input_size, preprocessing, False)
        names = _classes(backbone, classes)
        model = Classifier(backbone, names, classes is not None, task_of(many_labels))
        return _unfrozen(model, timm_model) if finetune else model


def _unfrozen(model: _Model, original: nn.Module) -> _Model:
    """Unfreeze the backbone. Layers that the user froze stay frozen, unless that is all of them."""
    if model.mimic or model.places:
        raise UsageError("mimic= and places= need a frozen backbone, so leave finetune= out.")
    backbone, model.fit_defaults = model.backbone.requires_grad_(), {"finetune": True}
    original = as_model(original)
    net = original.backbone.net if isinstance(original, WrappedModel) else unwrap(original)[0]
    pairs = zip(backbone.net.parameters(), net.parameters(), strict=False)
    used = [(ours, theirs) for ours, theirs in pairs if ours.requires_grad]
    if any(theirs.requires_grad for _, theirs in used):
        for ours, theirs in used:
            ours.requires_grad_(theirs.requires_grad)
    return model


def _backbone(net: nn.Module, size: Any, preprocessing: Any, mimic: bool) -> Backbone:
    """Build the backbone. One of our models brings its own, with its head if it is mimicked."""
    if not isinstance(net := as_model(net), WrappedModel):
        return Backbone(net, size, preprocessing)
    inner, declared = net.backbone.net, net.backbone.declaration()
    if mimic and not net.has_own_head:
        net.decider.require_trained("mimic")
        inner, declared = net.decider, replace(declared, classes=None, checkpoint=None, legacy=None)
        declared = replace(declared, output="logits", many_labels=net.many_labels)
    return Backbone(Declared(inner, declared), size, preprocessing)


def _own_classes(net: nn.Module, backbone: Backbone, classes: ClassesLike | None) -> list[str]:
    if backbone.input_shape is None or backbone.source.class_count() == 0:
        raise UsageError(
            "mimic=True needs a classifier with a head, and of a known input_size. This model has "
            "no predictions to mimic."
        )
    with torch.no_grad():
        count = backbone.logits(probe_input(backbone.input_shape).to(backbone.device)).shape[1]
    known = net.network.classes if isinstance(net, Saveable) else backbone.source.class_names()
    names = class_names(classes if classes is not None else known or max(count, 2))
    names = binary_names(names[0]) if len(names) == 1 else names
    if len(names) != max(count, 2):
        raise UsageError(f"The classifier has {count:,} outputs, but classes has {len(names):,}.")
    return names


def _classes(backbone: Backbone, classes: ClassesLike | None) -> list[str]:
    names = class_names(max(backbone.source.class_count() or 0, 2) if classes is None else classes)
    if len(names) < 2:
        raise UsageError(f"A classifier needs two or more classes; got {len(names)}.")
    return names
