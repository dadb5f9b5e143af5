"""`report`: measuring and explaining whatever it is given, for one HTML page."""

import dataclasses
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from xbottleneck.atomic import write_file
from xbottleneck.attribution.running import attribute
from xbottleneck.backbone.adapter import evaluating
from xbottleneck.bottlenecks.additive import term_table
from xbottleneck.bottlenecks.model import ConceptModel
from xbottleneck.checks import check_count, check_seed
from xbottleneck.choices import Choice, ChoiceLike, choose_all
from xbottleneck.concepts import Concepts, SlotLayout
from xbottleneck.data.alignment import align_concepts
from xbottleneck.data.classes import are_unnamed, class_names
from xbottleneck.data.dataset import UNKNOWN_CLASS, Data, require_data
from xbottleneck.data.housekeeping import CacheLike
from xbottleneck.data.inputs import Tensors, as_batch
from xbottleneck.data.pictures import as_picture
from xbottleneck.debate import trust
from xbottleneck.debate.model import Debater
from xbottleneck.errors import DataError, NotApplicable, UsageError, XBottleneckWarning, warn
from xbottleneck.metrics.evaluation import evaluate
from xbottleneck.names import quote
from xbottleneck.progress import progress_bar
from xbottleneck.reporting.page import report_page
from xbottleneck.request import Scorer
from xbottleneck.results.reports import Case, Findings, Saliency
from xbottleneck.studies.comparing import compare
from xbottleneck.studies.curves import intervention_curves
from xbottleneck.studies.trials import some_rows

_MOST_FOR_CURVE, _MOST_FOR_MAPS, _CHUNK = 500, 20, 10


def report(
    model: nn.Module,
    data: Data,
    path: str | os.PathLike[str] = "report.html",
    *,
    debate: Debater | None = None,
    baselines: ChoiceLike | Sequence[ChoiceLike] = ("gradcam",),
    images: int = 50,
    split: str = "test",
    title: str = "Why the model decided",
    seed: int = 0,
    cache: CacheLike = True,
    progress: bool = True,
) -> Path:
    """Write one HTML file, in which a person can see why a model decides, and correct it.

    Args:
        model: A concept model, a debate, or any classifier. A debate on a concept model shows both.
        data: The overview is measured on all of its ``split``.
        path: The file to write.
        debate: A debate to show beside ``model``.
        baselines: Explainers to show, as for `compare`. Empty for none.
        images: How many to draw from the split.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        title: The page's heading.
        seed: For the choice of images, and whatever else is random.
        cache: As for `fit`.
        progress: Show progress bars on standard error.
    """
    target = Path(path).expanduser()
    if target.is_dir():
        raise UsageError(f"{target} is a folder. Name the file, such as {target / 'report.html'}.")
    if isinstance(model, Debater) and debate in (None, model):
        debate, subject = model, model.classifier
        model = model if subject.has_own_head else subject.model
    elif isinstance(model, Debater) or not isinstance(debate, Debater | None):
        raise UsageError("debate= takes a debate, to show beside a model that is not one.")
    if debate is not None:
        debate.require_trained("report")
    rows = some_rows(require_data(data), split, check_count("images", images), check_seed(seed))
    maker = _Maker(model, debate, choose_all("explainers", baselines), data, seed, cache, progress)

    def page() -> bytes:
        with torch.inference_mode(False), _noting_warnings() as noted:
            findings = maker.findings(title, split)
            cases = list(maker.cases(rows.tolist(), findings))
        findings.warnings = list(dict.fromkeys(noted + findings.warnings))
        return report_page(findings, cases).encode("utf-8", "backslashreplace")

    return write_file(target, page)


@contextmanager
def _noting_warnings() -> Iterator[list[str]]:
    """The page's reader must see every warning, and the caller still gets each once."""
    noted: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", XBottleneckWarning)
        # These are said beside each map instead.
        warnings.filterwarnings("ignore", "The values of|A Grad-CAM map is blank")
        yield noted
    noted += dict.fromkeys(str(w.message) for w in caught if w.category is XBottleneckWarning)
    for message in noted:
        warn(message)


@dataclasses.dataclass
class _Maker:
    model: nn.Module
    debate: Debater | None
    baselines: list[Choice]
    data: Data
    seed: int
    cache: CacheLike
    progress: bool

    def __post_init__(self) -> None:
        inputs = self.data.inputs
        shape = inputs.tensor.shape[1:] if isinstance(inputs, Tensors) else None
        if shape is not None and len(shape) != 3:
            raise DataError("A report shows images, so inputs must be N×C×H×W.")
        self.score = Scorer(self.model, shape, None)
        self.concepts: Concepts = getattr(self.model, "concepts", Concepts())

    def findings(self, title: str, split: str) -> Findings:
        data, size = self.data, len(self.data.rows(split))
        with torch.no_grad():
            first = as_batch([data.inputs[0]], self.score.backbone)
            logits = self.score(first)
        classes = self.score.names or class_names(logits.shape[1])
        found = Findings(title, split, size, classes, self.concepts, data.paths is not None)
        found.warnings += data.notes
        shared: dict[str, Any] = {"split": split, "seed": self.seed, "progress": self.progress}
        cached: dict[str, Any] = shared | {"cache": self.cache}
        if are_unnamed(classes) and not are_unnamed(data.classes):
            found.warnings.append("The model's classes have no names, so they are shown by number.")
        if isinstance(self.model, ConceptModel):
            is_labelled = (data.labels[data.rows(split)] != UNKNOWN_CLASS).any()
            if is_labelled or data.concepts:
                found.scores = evaluate(self.model, data, **cached)
                found.warnings += found.scores.notes
            if self.concepts:
                some = some_rows(data, split, _MOST_FOR_CURVE, self.seed)
                with suppress(DataError):  # there are no true answers to give
                    found.curves = intervention_curves(
                        self.model,
                        dataclasses.replace(data, splits={"test": some}),
                        split="test",
                        policies=["expected_change", "random"],
                        seed=self.seed,
                        cache=self.cache,
                        progress=self.progress,
                    )
        if self.debate is not None:
            found.debate_scores = evaluate(self.debate, data, **cached)
            found.warnings += found.debate_scores.notes + trust.doubts(self.debate.validation)
            with torch.no_grad():
                theirs = self.debate.classifier.logits(
                    as_batch([data.inputs[0]], self.debate.backbone)
                )
            is_same = theirs.shape == logits.shape and torch.allclose(
                theirs.to(logits), logits, 1e-3
            )
            found.is_debate_separate = not is_same
        if self.baselines:
            beside = [Choice("random", {})] * (Choice("random", {}) not in self.baselines)
            found.comparison = compare(
                self.model,
                data,
                self.baselines + beside,
                ["deletion", "insertion"],
                images=_MOST_FOR_MAPS,
                **shared,
            )
            for row in found.comparison.rows:
                if row.failure:
                    raise UsageError(f"{quote(row.explainer)} cannot be shown: {row.failure}")
                found.warnings += [f"{row.explainer}: {note}" for note in row.notes]
        return found

    def cases(self, rows: list[int], findings: Findings) -> Iterator[Case]:
        data, backbone, paths = self.data, self.score.backbone, self.data.paths
        root = None if paths is None else os.path.commonpath({path.parent for path in paths})
        truth = (
            SlotLayout(self.concepts).indices(align_concepts(data, self.concepts)[rows]).tolist()
        )
        with progress_bar("Explaining images", len(rows), self.progress) as bar:
            for start in range(0, len(rows), _CHUNK):
                own = rows[start : start + _CHUNK]
                items = [data.inputs[row] for row in own]
                results = [
                    attribute(self.model, items, name, seed=self.seed, **options)
                    for name, options in self.baselines
                ]
                for at, (row, item) in enumerate(zip(own, items, strict=True)):
                    x, label = as_batch([item], backbone), int(data.labels[row])
                    picture = as_picture(backbone, x[0], not isinstance(item, Tensor))
                    assert picture is not None
                    explanation = terms = None
                    if isinstance(self.model, ConceptModel) and self.concepts:
                        terms = self._terms(self.model, x, findings)
                        policy = "expected_change" if terms is None else None
                        explanation = self.model.explain(item, policy=policy, by="concept")
                    with torch.no_grad():
                        logits = explanation.logits if explanation else self.score(x)[0].cpu()
                    errors = (r.completeness_error for r in results)
                    yield Case(
                        f"row {row}"
                        if paths is None
                        else paths[row].relative_to(root or "").as_posix(),
                        picture,
                        None if label == UNKNOWN_CLASS else data.classes[label],
                        logits,
                        explanation,
                        truth[start + at],
                        terms,
                        None if self.debate is None else self.debate.explain(item, seed=self.seed),
                        [
                            Saliency(c.label, r.maps[at].cpu(), None if e is None else float(e[at]))
                            for c, r, e in zip(self.baselines, results, errors, strict=True)
                        ],
                    )
                    bar.advance()

    @staticmethod
    def _terms(model: ConceptModel, x: Tensor, findings: Findings) -> Tensor | None:
        if findings.not_live is None:
            try:
                with torch.no_grad(), evaluating(model):
                    return term_table(model.head, model.encode(model.embed(x)))
            except NotApplicable as reason:
                findings.not_live = str(reason)
        return None
