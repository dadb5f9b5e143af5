"""An audit, as users and the rest of the library see it."""

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xbottleneck.backbone.wrapped import CropFiles, Saved
from xbottleneck.base.checks import check_seed
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.names import without_paths
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.task import find_class
from xbottleneck.display import canvas
from xbottleneck.display.notebook import notebook_html
from xbottleneck.evaluation.section import ReportRequest, Section
from xbottleneck.patterns import plots, repairing, text
from xbottleneck.patterns.album import Album, KeptCrops, KeptImages
from xbottleneck.patterns.contrast import contrast
from xbottleneck.patterns.dictionary import Dictionary
from xbottleneck.patterns.findings import Spot
from xbottleneck.patterns.labels import ClassLike
from xbottleneck.patterns.marks import read_marks
from xbottleneck.patterns.record import Record
from xbottleneck.patterns.repaired import Repaired
from xbottleneck.patterns.report import AuditSection
from xbottleneck.patterns.results import Contrast, Example, Pattern
from xbottleneck.patterns.state import AuditState, Source
from xbottleneck.setup_check.labels import with_own_names


class Audit(AuditState):
    """What a classifier relies on. ``audit["cat"]`` is a class's patterns, the largest first.

    Attributes:
        patterns: Every `Pattern`, in order of id.
        classes: The class names.
        notes: What to know before believing it.
    """

    saved_as = "audit"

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
        first, second = (find_class(one, self.classes) for one in (a, b))
        given = None if data is None else as_data(data).read_by(self.backbone)
        if given is not None and not self.is_of(given):
            raise DataError(
                "These are not the images that were audited. Give those, or audit these."
            )
        album = self.require_album() if given is None else Album(given.inputs, self.backbone)
        with torch.inference_mode(False), placed(self.classifier, device):
            return contrast(self, album, first, second)

    def remove(
        self,
        patterns: Pattern | int | Iterable[Pattern | int] | str | os.PathLike[str],
        data: DataLike | None = None,
        *,
        refit: bool = True,
        seed: int = 0,
        device: DeviceLike = "auto",
        progress: bool = True,
    ) -> Repaired:
        """A new model that gives logits without relying on some patterns. Print it to see the cost.

        Args:
            patterns: Patterns or their ids; or the file of marks from the report's page.
            data: Labelled images. The last layer is then refitted on their training split, and
                measured on their test split. An audit from `load` needs some images.
            refit: False only projects the patterns out, as it does without labels.
            seed: For the images that the patterns are tried on.
            device: Where the model runs meanwhile.
            progress: Show a progress bar on standard error.
        """
        if isinstance(patterns, str | os.PathLike):
            patterns = read_marks(self, Path(patterns).expanduser())
        listed = patterns if isinstance(patterns, Iterable) else [patterns]
        if not (chosen := list(dict.fromkeys(map(self.pattern, listed)))):
            raise UsageError(
                "No pattern was given or marked as irrelevant, so none can be removed."
            )
        data = None if data is None else as_data(data, "train", progress=progress)
        data = data and with_own_names(data.read_by(self.backbone), self.classes)
        with torch.inference_mode(False):
            return repairing.remove(self, chosen, data, refit, check_seed(seed), device, progress)

    def plot(
        self,
        path: str | os.PathLike[str] | None = None,
        which: ClassLike | Iterable[Pattern] | None = None,
        *,
        overwrite: bool = False,
    ) -> Figure:
        """Draw a row of crops for each of some patterns.

        Args:
            path: A file to write the picture to.
            which: A class, or a list of patterns. By default the suspects, or else the largest.
            overwrite: Replace whatever is there, and not only an unedited output of this kind.
        """
        return canvas.plot(functools.partial(plots.draw, audit=self, which=which), path, overwrite)

    def __repr__(self) -> str:
        return text.audit_text(self)

    def _repr_html_(self) -> str:
        draw, rows = (
            functools.partial(plots.draw, audit=self),
            text.pattern_rows(self.patterns[:200]),
        )
        return notebook_html(draw, text.headline(self), "pattern", rows)

    def section(self, request: ReportRequest) -> Section:
        return AuditSection(request, self)

    def to_onnx(self, corrections: bool) -> bytes:
        raise UsageError("An audit cannot be exported. Export the model that remove gives.")

    def config(self) -> dict[str, Any]:
        patterns = [
            vars(pattern) | {"examples": [[*one.spot, *one.box] for one in pattern.examples]}
            for pattern in self.patterns
        ]
        return {
            "model": self.saved_as,
            **super().config(),
            "identity": self.identity,
            "patterns": patterns,
            "notes": list(map(without_paths, self.notes)),
            "width": len(self.dictionary.mean),
            **self.source._asdict(),
        }

    def extra_tensors(self) -> dict[str, Tensor]:
        return super().extra_tensors() | self.record._asdict()

    def crops(self, most: int | None) -> CropFiles:
        return {p.id: [e.source.file(e.spot) for e in p.examples[:most]] for p in self.patterns}

    @staticmethod
    def given_names(config: dict[str, Any]) -> dict[int, str]:
        return {one["id"]: one["given_name"] for one in config["patterns"] if one["given_name"]}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        record = Record(**{n: saved.extra[n] for n in Record._fields if n in saved.extra})
        whole = KeptImages.saved(config, saved.extra)
        album = None if whole is None else Album(whole, saved.backbone)

        def examples(pattern: dict[str, Any]) -> list[Example]:
            if album is not None:
                return [Example(Spot(*spot), album) for spot in pattern["examples"]]
            pairs = zip(pattern["examples"], saved.crops.get(pattern["id"], ()), strict=False)
            kept = {Spot(*one[:3]): (tuple(one[3:]), file) for one, file in pairs}
            return [Example(spot, KeptCrops(kept)) for spot in kept]

        patterns = [Pattern(**one | {"examples": examples(one)}) for one in config["patterns"]]
        source = Source(
            config.get("data"), config["tensor_shape"], bool(config.get("knows_history"))
        )
        return cls(
            cls.saved_classifier(config, saved),
            config["classes"],
            Dictionary.blank(len(patterns), config["width"]),
            record,
            album,
            patterns,
            config["notes"],
            source,
            config.get("identity"),
        )
