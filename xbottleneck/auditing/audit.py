"""`Audit`: comparing, repairing, drawing and saving the results of an audit."""

import functools
import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, Self

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.auditing import display
from xbottleneck.auditing.contents import AuditContents, AuditedData
from xbottleneck.auditing.removal import AS_AUDITED, WhatLike, own_finding, request_of
from xbottleneck.auditing.report import AuditSection
from xbottleneck.auditing.results import Contrast, Record, Results
from xbottleneck.base.devices import DeviceLike, choose_device, device_of, placed
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.text import quote_all, without_paths
from xbottleneck.confounds.groups import ByLike
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.inputs import Inputs
from xbottleneck.display import canvas
from xbottleneck.display.canvas import notebook_html
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import ClassLike, find_class
from xbottleneck.models.wrapped import CropFiles, Saveable, Saved
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.examples import ImageSource, KeptCrops, Spot
from xbottleneck.patterns.pattern import Example, Pattern, identity_of
from xbottleneck.repair.model import Repaired
from xbottleneck.repair.preparation import Preparation
from xbottleneck.repair.remove import repair
from xbottleneck.swaps.audited import require_audit
from xbottleneck.swaps.augmentation import Swaps
from xbottleneck.swaps.cue import SPOT, CueLike
from xbottleneck.swaps.findings import Differences, Finding
from xbottleneck.swaps.subject import SubjectFinder, SubjectLike
from xbottleneck.training.settings import Settings


class Audit(AuditContents, Saveable):
    """What a classifier relies on. ``audit["cat"]`` is a class's patterns, the largest first.

    Attributes:
        findings: A `Finding` for every test.
        concept_findings: For a concept model, a `Finding` for each concept and cue.
        results: The findings, with the ``threshold``, what was ``untested``, and a few ``masks``.
        groups: The accuracy of each class within each group of images, and the ``worst``.
        data: The result of `check_data` for the audited data.
        patterns: Every `Pattern`, in order of id. A model with no spatial map has none.
        classes: The class names.
        notes: Caveats about the results.
        image_source: The audited images. A loaded audit has None.
        identity: A digest that tells audits apart. A pattern's id is valid only in its own audit.
    """

    saved_as = "audit"

    def against(self, older: AuditContents) -> Differences:
        """The shortcuts that are new, gone or changed since the audit of an older checkpoint."""
        baseline = require_audit(older, "older").as_baseline().require_same_images(self.source.data)
        return Differences.between(baseline.findings, self.findings)

    def to_dict(self) -> dict[str, Any]:
        """Everything but the pictures, ready for JSON."""
        return {
            "verdict": self.verdict,
            "headline": display.headline(self),
            "doubts": self.doubts,
            "shortcuts": [one.to_dict() for one in self.shortcuts],
            "questions": [one.to_dict() for one in self.questions],
            "findings": [one.to_dict() for one in self.findings],
            "follows": self.follows,
            "concept_findings": [one.to_dict() for one in self.concept_findings],
            "threshold": self.results.threshold,
            "untested": self.results.untested,
            "groups": [one.to_dict() for one in self.groups],
            "data": self.data.config(),
            "images": len(self.record.rows),
            "image_history": self.image_history.counts,
            "held_out_accuracy": self.held_out_accuracy,
            "accuracy": self.accuracy,
            "stability": self.stability,
            "suspects": [pattern.id for pattern in self.suspects],
            "confusions": [pair.to_dict() for pair in self.confusions],
            "patterns": [pattern.to_dict() for pattern in self.patterns],
            "notes": self.notes,
            "setup": self.setup.to_dict(),
        }

    def contrast(
        self,
        a: ClassLike,
        b: ClassLike,
        data: DataLike | None = None,
        *,
        device: DeviceLike = "auto",
    ) -> Contrast:
        """The patterns that tell two classes apart, and those behind the mistakes between them.

        Args:
            data: The audited images, which an audit from `load` needs again.
        """
        self.require_patterns()
        first, second = (find_class(one, self.classes) for one in (a, b))
        inputs = self._audited_inputs(data)
        with torch.inference_mode(False), placed(self.classifier, device):
            return self.contrast_in(inputs, first, second)

    def carriers(
        self, spot: Finding, data: DataLike | None = None, *, device: DeviceLike = "auto"
    ) -> list[int]:
        """The rows of the data that carry a spot, the strongest first.

        They are sought among the images of its class, and those that are predicted as that class.

        Args:
            spot: One of `questions`, or of `shortcuts`.
            data: The audited images, which an audit from `load` needs again.
        """
        if own_finding(self, spot).cue != SPOT:
            raise UsageError(f"{spot!r} is no spot. For a pattern, use images_with.")
        inputs, at = self._audited_inputs(data), self.classes.index(str(spot.class_name))
        with torch.inference_mode(False), placed(self.classifier, device):
            return self.carriers_in(inputs, at)

    def _audited_inputs(self, data: DataLike | None) -> Inputs:
        given = None if data is None else as_data(data).read_by(self.backbone)
        if given is not None and not self.is_of(given):
            raise DataError(
                "These are not the images that were audited. Give those, or audit these."
            )
        return (self.require_images() if given is None else given).inputs

    def remove(
        self,
        what: WhatLike,
        data: DataLike | None = None,
        finetune: bool = False,
        *,
        by: ByLike = None,
        cues: CueLike | Iterable[CueLike] | None = None,
        subject: SubjectLike = AS_AUDITED,
        protect_missing: bool = True,
        seed: int = 0,
        device: DeviceLike = "auto",
        progress: bool = True,
        **settings: Any,
    ) -> Repaired:
        """Retrain a copy of the model not to rely on some cues. Print it to see whether it worked.

        Args:
            what: Findings such as `shortcuts`, patterns or their ids, or the page's file of marks.
                A file selects what it marks as a shortcut, and any `shortcuts` left unmarked.
                To mark one of `questions` as a shortcut, pass it here.
            data: Images, by default the audited ones. The model learns from the training split, and
                is judged on the others. They are required for an audit from `load`.
            finetune: Train every layer, and not only the last.
            by: As for `audit`. The groups are then balanced, and they decide the verdict.
            cues: Your own cues, which an audit from `load` needs again.
            subject: Your own masks or boxes, which an audit from `load` needs again.
            protect_missing: Make only changes that cannot harm a class with too few images to
                measure, and refuse if there are none.
            seed: Chooses the held-out images and the donors.
            device: Where the model runs meanwhile.
            progress: Show progress bars on standard error.
            settings: With ``finetune``, as for `fit`: ``epochs``, ``learning_rate``,
                ``batch_size``, ``resume`` and so on.
        """
        if settings and not finetune:
            raise UsageError(f"remove takes {quote_all(settings)} only with finetune=True.")
        if finetune and getattr(self.classifier.wrapped, "concepts", None):
            raise UsageError("Fine-tuning would undo this model's concepts. Leave finetune out.")
        plan = Settings.of(settings | {"seed": seed, "device": device, "progress": progress})
        request = request_of(self, what, data, cues, subject, by, progress)
        with torch.inference_mode(False):
            classifier = FrozenClassifier.copying(self)
            home = device_of(classifier)
            with placed(classifier, device):
                job = Preparation(classifier, request, plan.seed, progress, use_all=finetune)
                repaired = repair(job, plan if finetune else None, protect_missing)
            return repaired.to(home)

    def swaps(
        self,
        what: WhatLike,
        data: DataLike | None = None,
        *,
        cues: CueLike | Iterable[CueLike] | None = None,
        subject: SubjectLike = AS_AUDITED,
        device: DeviceLike = "auto",
    ) -> Swaps:
        """The swaps that `remove` learns from, as a transform of batches for your own loop.

        The arguments are those of `remove`. The donors are the data's training images.
        """
        request = request_of(self, what, data, cues, subject, (), False)
        with torch.inference_mode(False):
            classifier = FrozenClassifier.copying(self)
            classifier.to(choose_device(device, classifier))
            return Preparation(classifier, request).swaps()

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        which: display.Drawn = None,
        *,
        overwrite: bool = False,
    ) -> Figure:
        """Draw example swaps for some findings, or a row of crops for each of some patterns.

        Args:
            path: A file to write the picture to.
            which: A class, or a list of patterns or of findings. The default is the shortcuts, or
                else the largest patterns, or else the findings that are closest to a shortcut.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        return canvas.plot(
            functools.partial(display.draw, audit=self, which=which), path, overwrite
        )

    def __repr__(self) -> str:
        return display.audit_text(self)

    def _repr_html_(self) -> str | None:
        if not self.patterns:
            return None  # a notebook then shows the text
        draw = functools.partial(display.draw, audit=self)
        rows = display.pattern_rows(self, self.patterns[:200])
        return notebook_html(draw, display.headline(self), "pattern", rows)

    def section(self, request: ReportRequest) -> Section:
        return AuditSection(request, self)

    def config(self) -> dict[str, Any]:
        patterns = [
            vars(pattern) | {"examples": [[*one.spot, *one.box] for one in pattern.examples]}
            for pattern in self.patterns
        ]
        return {
            "model": self.saved_as,
            **self.network.config(),
            "identity": self.identity,
            "patterns": patterns,
            "results": self.results.config(),
            "notes": list(map(without_paths, self.notes)),
            **self.source._asdict(),
        }

    def extra_tensors(self) -> dict[str, Tensor]:
        own = self.record._asdict() | self.dictionary.state_dict()
        masks = self.results.found_masks
        return self.network.extra_tensors() | own | (masks.tensors() if masks else {})

    def crops(self, most: int | None) -> CropFiles:
        return {p.id: [e.source.file(e.spot) for e in p.examples[:most]] for p in self.patterns}

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]:
        return {one["id"]: one["given_name"] for one in config["patterns"] if one["given_name"]}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        whole = saved.legacy.get("whole_images")
        image_source = None if whole is None else ImageSource(whole, saved.backbone)

        def examples(pattern: dict[str, Any]) -> list[Example]:
            if image_source is not None:
                return [Example(Spot(*spot), image_source) for spot in pattern["examples"]]
            pairs = zip(pattern["examples"], saved.crops.get(pattern["id"], ()), strict=False)
            kept = {Spot(*one[:3]): (tuple(one[3:]), file) for one, file in pairs}
            return [Example(spot, KeptCrops(kept)) for spot in kept]

        patterns = [Pattern(**one | {"examples": examples(one)}) for one in config["patterns"]]
        results = Results.from_config(config["results"], patterns)
        return cls(
            classifier=BareClassifier.saved_classifier(config, saved),
            classes=config["classes"],
            identity=config["identity"] or identity_of(patterns),
            results=replace(results, found_masks=SubjectFinder.from_tensors(saved.extra)),
            record=Record(*(saved.extra[name] for name in Record._fields)),
            patterns=patterns,
            dictionary=Dictionary(*(saved.extra[name] for name in Dictionary.TENSORS)),
            image_source=image_source,
            source=AuditedData(*(config[name] for name in AuditedData._fields)),
            notes=config["notes"],
        )
