"""`audit`: from a classifier and some images to a verdict, and what each class relies on."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from xbottleneck.auditing.audit import Audit
from xbottleneck.auditing.contents import AuditedData
from xbottleneck.auditing.display import MOST_LISTED
from xbottleneck.auditing.experiments import Trials
from xbottleneck.auditing.marks import AllowLike
from xbottleneck.auditing.results import AuditPlan, Record, Results
from xbottleneck.auditing.verdict import Baseline
from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import (
    UsageError,
    check_count,
    check_number,
    check_seed,
)
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.text import quote_all, without_paths
from xbottleneck.confounds.groups import ByLike, named_columns
from xbottleneck.data.alignment import match_labels
from xbottleneck.data.as_data import DataLike, as_data
from xbottleneck.data.dataset import image_shape
from xbottleneck.data.images import without_example
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.results import ImageHistory
from xbottleneck.evaluation.runs import digest
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.image_text import SIGLIP, Embedder, ImageTextLike
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.task import ClassLike, are_unnamed, class_names, find_class
from xbottleneck.patterns.cells import CellReader, drops
from xbottleneck.patterns.naming import VOCABULARY, guess_names, load_namer
from xbottleneck.patterns.pattern import identity_of, listed_patterns
from xbottleneck.patterns.search import EXAMPLES, ClassPatterns, FoundPatterns, find_patterns
from xbottleneck.setup_check.check import check_classifier
from xbottleneck.swaps.audited import require_audit
from xbottleneck.swaps.cue import PATTERN, SPOT, CueLike, checked_cues, listed_cues
from xbottleneck.swaps.judging import THRESHOLD
from xbottleneck.swaps.subject import SubjectLike

# The images in which each pattern is hidden.
_HIDDEN_IN = 3
_FEW_IMAGES = 10
_NO_MAP = (
    "The model has no spatial map, so it has no patterns, and the pattern test does not apply. "
    "The tests of the other cues do not need a map."
)
_NO_PATTERN = (
    "No pattern was found. A class needs at least two images that have its label, or that are "
    "predicted as that class. Give more images, or check classes=."
)


def audit(
    classifier: nn.Module,
    data: DataLike,
    *,
    cues: CueLike | Iterable[CueLike] | None = None,
    subject: SubjectLike = "auto",
    allow: AllowLike = (),
    baseline: Audit | Baseline | None = None,
    by: ByLike = None,
    threshold: float = THRESHOLD,
    classes: ClassLike | Iterable[ClassLike] | None = None,
    budget: int = 200,
    names: bool | Iterable[str] = True,
    named: int | Literal["auto"] | None = "auto",
    seed: int = 0,
    namer: ImageTextLike = SIGLIP,
    effects: bool = True,
    patterns: int = 8,
    examples: int = EXAMPLES,
    split: str = "all",
    device: DeviceLike = "auto",
    cache: CacheLike = True,
    progress: bool = True,
) -> Audit:
    """Test a classifier for shortcuts (spurious correlations), and find what each class relies on.

    A model with no spatial map, such as an MLP, gets every test except that of the patterns.

    Args:
        classifier: Anything that `attribute` takes. It is left as it was.
        data: Images, ideally those that the model was trained on. Labels are optional.
        cues: What to test: registered names, or your own `Cue` objects and functions. By default
            ``"background"``, ``"border"``, ``"tone"``, ``"grain"``, ``"saturation"``,
            ``"sharpness"``, ``"pattern"`` and ``"spot"``.
        subject: Where the subject is. ``"auto"`` finds it with DINOv2. You can also give a folder
            of masks named as the images, N×4 boxes, or ``"boxes"`` for the data's own. None uses
            the centre of each image, and waives the test of the background.
        allow: Cues that are fair evidence in this task, as ``"tone"`` or ``"tone:CLASS"``. Their
            tests are waived. The page's file of marks allows the findings that it marks as fine,
            and answers the questions about spots.
            ``"groups"`` waives the comparison of groups.
        baseline: An older model's audit of the same images. Shortcuts and weak groups that the
            older model also has do not count against the verdict.
        by: Columns of the table, such as the hospital, within which to measure accuracy; or a dict
            with a value for every row. By default, groups are guessed from the background.
        threshold: The model relies on a cue if the cue's flip rate minus its control's is
            significantly above this. A pass needs it significantly below twice this.
        classes: The classes to audit, by name or index. By default all that the images show.
        budget: The most classes that get tests of their own. Those likeliest to have a shortcut
            come first, and the verdict names any that are left.
        names: Guess names from a built-in vocabulary, or from your own list of phrases; or False.
        named: How many patterns to name, suspects and the largest first; None for all. Naming
            is slow, so ``"auto"`` names only the suspects. With your own ``names`` or ``namer``,
            it names 12.
        seed: Seeds the clustering and the sampling of images.
        namer: The image-text model that guesses names, as a transformers name or folder.
        effects: Measure what hiding each pattern does to the model, at about seven passes each.
        patterns: The maximum number of patterns for each class.
        examples: The maximum number of crops for each pattern, and of swaps for each finding.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        device: Where the models run. ``"auto"`` takes an accelerator if there is one.
        cache: False to keep none of the namer's embeddings, or a folder to keep them in.
        progress: Show progress bars on standard error.
    """
    most, seed = check_count("patterns", patterns), check_seed(seed)
    check_count("examples", examples, 0)
    phrases, only_suspects = _phrases(names), named == "auto" and names is True and namer == SIGLIP
    if named is not None:
        named = MOST_LISTED if named == "auto" else check_count("named", named, 0)
    listed, threshold = listed_cues(cues), check_number("threshold", threshold, 0, 1)
    checked, data = checked_cues(listed), as_data(data, split, progress=progress)
    if not isinstance(baseline, Baseline | None):
        baseline = require_audit(baseline, "baseline=").as_baseline()
    older = baseline.require_same_images(data.inputs.identity()) if baseline else None
    columns = named_columns(by, data)
    naming = _Naming(phrases, named, only_suspects, namer, cache)
    with torch.inference_mode(False):
        frozen = FrozenClassifier.copying(classifier, image_shape(data))
        with placed(frozen, device):
            frozen.take_tensors(data.inputs.tensor_shape, data.inputs.transform)
            plan = AuditPlan(
                data=check_classifier(frozen, data, device, progress),
                cues=checked,
                tests_patterns=PATTERN in listed,
                tests_spots=SPOT in listed,
                subject=subject,
                allow=allow,
                columns=columns,
                threshold=threshold,
                budget=check_count("budget", budget),
                baseline=older,
                seed=seed,
                progress=progress,
            )
            result = _run(frozen, plan, split, classes, most, effects, naming)
    for pattern in result.patterns:
        del pattern.examples[examples:]
    for finding in result.findings:
        del finding.examples[examples:], finding.crops[examples:]
    return result


class _Naming(NamedTuple):
    """The arguments of `audit` that say how patterns are named."""

    names: bool | list[str]
    most: int | None
    only_suspects: bool
    namer: ImageTextLike
    cache: CacheLike

    def load(self, reader: CellReader, progress: bool, notes: list[str]) -> Embedder | None:
        if not self.names or self.most == 0 or not reader.has_map:
            return None
        is_default, device = self.names is True and self.namer == SIGLIP, reader.backbone.device
        return load_namer(self.namer, is_default, device, self.cache, progress, notes)


def _phrases(names: object) -> bool | list[str]:
    if isinstance(names, bool):
        return names
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if len(listed) < 2 or not all(isinstance(one, str) and one.strip() for one in listed):
        raise UsageError(f"names must be True, False, or two or more phrases; got {names!r}.")
    return list(dict.fromkeys(listed))


def _run(
    classifier: FrozenClassifier,
    plan: AuditPlan,
    split: str,
    classes: ClassLike | Iterable[ClassLike] | None,
    most_patterns: int,
    effects: bool,
    naming: _Naming,
) -> Audit:
    """Audit a classifier on its own device. The result holds that same classifier."""
    data, rows, progress = plan.data, plan.data.rows(split), plan.progress
    parallel.sync_weights(classifier)
    reader = CellReader(classifier, data.inputs, len(rows))
    classifier.backbone.measure(reader.shape)
    names, chosen = _name_and_choose(classifier.names, reader.outputs, classes)
    labels, notes = match_labels(data, names, classifier.task)
    # The user's own namer is loaded first, so that a wrong name fails early. The default one is
    # loaded after the tests have freed their memory.
    embedder = None if naming.namer == SIGLIP else naming.load(reader, progress, notes)
    trials = Trials(plan, reader, rows, names, chosen)
    found = find_patterns(reader, rows, labels, names, chosen, most_patterns, plan.seed, progress)
    history = ImageHistory.of(BareClassifier(classifier, names), data.inputs, rows)
    record = Record.of(data, rows, labels, found, history.seen)
    results = trials.run(record, found)
    if effects and found.patterns:
        _measure_effects(reader, found, trials.likeliest, plan)
    del trials
    shown = listed_patterns(found.patterns)[: naming.most]
    shown = [one for one in shown if one.suspect or not naming.only_suspects]
    if naming.namer == SIGLIP and shown:
        embedder = naming.load(reader, progress, notes)
    if embedder is not None and shown:
        phrases = VOCABULARY if isinstance(naming.names, bool) else naming.names
        guess_names(shown, found.patterns, phrases, embedder)
    notes += _pattern_notes(found, names, chosen) if reader.has_map else [_NO_MAP]
    source = AuditedData(data.inputs.identity(), data.inputs.tensor_shape, history.is_complete)
    return Audit(
        classifier=classifier,
        classes=names,
        identity=_identity(found, rows, source, results),
        results=results,
        record=record,
        patterns=found.patterns,
        dictionary=found.dictionary,
        image_source=found.image_source,
        source=source,
        # A file's name can be private, and notes are saved and shown.
        notes=[*map(without_paths, notes), *map(without_example, data.left_out)],
    )


def _identity(found: FoundPatterns, rows: Tensor, source: AuditedData, results: Results) -> str:
    """A digest of the patterns. Without any, it is of the images, the scores and the findings."""
    if found.patterns:
        return identity_of(found.patterns)
    scores = [round(mean, 3) for mean in found.scores[rows].mean(0).tolist()]
    return digest([source.data, scores, [(f.key, round(f.flips, 3)) for f in results.findings]])


def _pattern_notes(found: FoundPatterns, names: list[str], chosen: list[int]) -> list[str]:
    if not found.patterns:
        return [_NO_PATTERN]
    notes, sizes = [], {names[one.class_index]: len(one.rows) for one in found.by_class}
    if few := [name for name, size in sizes.items() if size < _FEW_IMAGES]:
        listed = quote_all(few, 5)
        notes.append(f"With under {_FEW_IMAGES} images, {listed} may show chance patterns.")
    if missing := [names[at] for at in chosen if names[at] not in sizes]:
        notes.append(
            f"{len(missing):,} of {len(chosen):,} classes have too few images to audit, such as "
            f"{quote_all(missing[:3])}."
        )
    return notes


def _name_and_choose(
    own: Sequence[str], count: int, given: ClassLike | Iterable[ClassLike] | None
) -> tuple[list[str], list[int]]:
    """The names of a model's outputs, and the indices of those to audit."""
    listed = [given] if isinstance(given, str | int) else None if given is None else list(given)
    names = list(own) or class_names(count)
    if listed == []:
        raise UsageError("classes is empty. Name at least one, or leave it out to audit them all.")
    try:
        chosen = range(count) if listed is None else {find_class(one, names) for one in listed}
    except UsageError as error:
        fix = " To name its outputs, use xb.declare(model, classes=...)." * are_unnamed(names)
        raise UsageError(f"{error}{fix}") from error
    return list(names), sorted(chosen)


def _measure_effects(
    reader: CellReader, found: FoundPatterns, classes: set[int], plan: AuditPlan
) -> None:
    """Set the ``effect`` and ``random_effect`` of some classes' patterns."""

    def measure(own: ClassPatterns) -> list[tuple[float, float]]:
        rows = [one.rows[:_HIDDEN_IN] for one in own.regions]
        masks = torch.cat([one.masks[:_HIDDEN_IN] for one in own.regions])
        both = drops(reader, own.class_index, torch.cat(rows), masks, plan.seed)
        pairs = zip(*(one.split([*map(len, rows)]) for one in both), strict=True)
        return [(float(hidden.mean()), float(moved.mean())) for hidden, moved in pairs]

    owners = zip(found.patterns, found.dictionary.class_indices.tolist(), strict=True)
    waiting = iter(patterns := [one for one, at in owners if at in classes])
    chosen = [one for one in found.by_class if one.class_index in classes]
    with progress_bar("Hiding patterns", len(patterns), plan.progress) as bar:
        for effects in parallel.shared_map(measure, chosen):
            for pair, pattern in zip(effects, waiting, strict=False):
                pattern.effect, pattern.random_effect = pair
            bar.advance(len(effects))
