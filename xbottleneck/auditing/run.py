"""`audit`: from a classifier and some images to a verdict, and what each class relies on."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from xbottleneck.auditing.audit import Audit, AuditedData
from xbottleneck.auditing.display import MOST_LISTED
from xbottleneck.auditing.experiments import AuditPlan, Results, Trials
from xbottleneck.auditing.marks import AllowLike
from xbottleneck.auditing.results import Record
from xbottleneck.auditing.verdict import Baseline
from xbottleneck.base import parallel
from xbottleneck.base.devices import DeviceLike, device_of, placed
from xbottleneck.base.errors import (
    DataError,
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
from xbottleneck.data.dataset import Data, image_shape
from xbottleneck.data.images import without_example
from xbottleneck.evaluation.classifier import BareClassifier
from xbottleneck.evaluation.results import ImageHistory
from xbottleneck.features.cache import CacheLike
from xbottleneck.features.image_text import SIGLIP, Embedder, ImageTextLike
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import probe_input
from xbottleneck.models.task import ClassLike, are_unnamed, class_names, find_class
from xbottleneck.patterns.cells import CellReader, drops
from xbottleneck.patterns.naming import VOCABULARY, guess_names, load_namer
from xbottleneck.patterns.pattern import Pattern, listed_patterns
from xbottleneck.patterns.search import EXAMPLES, ClassPatterns, find_patterns
from xbottleneck.setup_check.check import check_classifier
from xbottleneck.swaps.audited import require_audit
from xbottleneck.swaps.cue import PATTERN, CueLike, checked_cues, listed_cues
from xbottleneck.swaps.judging import THRESHOLD
from xbottleneck.swaps.subject import SubjectLike

# The images in which each pattern is hidden.
_HIDDEN_IN = 3
_FEW_IMAGES = 10


@dataclass(frozen=True)
class Options:
    """As in `audit`. With no ``plan``, it only finds patterns."""

    classes: ClassLike | Iterable[ClassLike] | None = None
    names: bool | Iterable[str] = True
    namer: ImageTextLike = SIGLIP
    effects: bool = True
    patterns: int = 8
    seed: int = 0
    cache: CacheLike = True
    progress: bool = True
    named: int | None = None
    plan: AuditPlan | None = None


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
    names: bool | Iterable[str] = True,
    named: int | None = MOST_LISTED,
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
    """Test a classifier for shortcuts, and find the patterns that each class relies on.

    Args:
        classifier: Anything that `attribute` takes. It is left as it was.
        data: Images, best those that it was trained on. Labels are optional.
        cues: What to test: registered names, or your own `Cue` objects and functions. By default
            ``"background"``, ``"border"``, ``"tone"``, ``"grain"`` and ``"pattern"``.
        subject: Where it is. ``"auto"`` finds it with DINOv2. Or give a folder of masks named as
            the images, N×4 boxes, ``"boxes"`` for the data's own, or None to take the middle and
            waive the test of the background.
        allow: Cues that are fair evidence in this task, as ``"tone"`` or ``"tone:CLASS"``; or the
            page's file of marks, for the findings that it marks as fine. Their tests are waived,
            and ``"groups"`` waives the comparison of groups.
        baseline: An older model's audit of the same images. The shortcuts and the weak groups that
            it has too then do not count against the verdict.
        by: Columns of the table, such as the hospital, within which to measure accuracy; or a dict
            with a value for every row. By default, groups are guessed from the background.
        threshold: A cue is relied on if it flips significantly over this share of images more than
            its control. A pass needs significantly under twice that share.
        classes: The classes to audit, by name or index. By default all that the images show.
        names: Guess names from a built-in vocabulary, or from your own list of phrases; or False.
        named: How many patterns to name, suspects and the largest first; None for all.
        seed: For the clustering, and for the images that it samples.
        namer: The image-text model for that: a transformers name or folder.
        effects: Measure what hiding each pattern does to the model, at about seven passes each.
        patterns: The most for each class.
        examples: The most crops that each pattern keeps, and swaps that each finding does.
        split: ``"train"``, ``"val"``, ``"test"`` or ``"all"``.
        device: Where the models run. ``"auto"`` takes an accelerator if there is one.
        cache: False to keep none of the namer's embeddings, or a folder to keep them in.
        progress: Show progress bars on standard error.
    """
    most, seed = check_count("patterns", patterns), check_seed(seed)
    check_count("examples", examples, 0)
    phrases, named = _phrases(names), None if named is None else check_count("named", named, 0)
    listed, threshold = listed_cues(cues), check_number("threshold", threshold, 0, 1)
    checked, data = checked_cues(listed), as_data(data, split, progress=progress)
    if baseline is not None:
        older = (
            baseline
            if isinstance(baseline, Baseline)
            else require_audit(baseline, "baseline=").as_baseline()
        )
        baseline = older.require_same_images(data.inputs.identity())
    columns = named_columns(by, data)
    plan = AuditPlan(checked, PATTERN in listed, subject, allow, columns, threshold, baseline)
    options = Options(classes, phrases, namer, effects, most, seed, cache, progress, named, plan)
    with torch.inference_mode(False):
        frozen = FrozenClassifier.copying(classifier, image_shape(data))
        frozen.backbone.require_tap(probe_input(data.inputs.shape(frozen.backbone.preprocessing)))
        with placed(frozen, device):
            frozen.take_tensors(data.inputs.tensor_shape, data.inputs.transform)
            data = check_classifier(frozen, data, device, progress)
            result = run_audit(frozen, data, data.rows(split), options)
    if not result.patterns:
        raise DataError(
            "No pattern was found. A class needs at least two images that have its label, or that "
            "the model gives to it. Give more images, or check classes=."
        )
    for pattern in result.patterns:
        del pattern.examples[examples:]
    for finding in result.findings:
        del finding.examples[examples:]
    return result


def _phrases(names: object) -> bool | list[str]:
    if isinstance(names, bool):
        return names
    listed = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if len(listed) < 2 or not all(isinstance(one, str) and one.strip() for one in listed):
        raise UsageError(f"names must be True, False, or two or more phrases; got {names!r}.")
    return list(dict.fromkeys(listed))


def run_audit(classifier: FrozenClassifier, data: Data, rows: Tensor, options: Options) -> Audit:
    """On the classifier's own device. The audit holds that classifier itself."""
    parallel.sync_weights(classifier)
    reader = CellReader(classifier, data.inputs, len(rows))
    classifier.backbone.measure(reader.shape)
    names, chosen = name_and_choose(classifier.names, reader.outputs, options.classes)
    labels, notes = match_labels(data, names, classifier.task)
    # The user's own namer is loaded first, so that a wrong name does not wait for the images. Ours
    # is loaded once the experiments have freed their memory.
    embedder = None if options.namer == SIGLIP else _embedder(classifier, options, notes)
    trials = options.plan and Trials(options.plan, reader, data, rows, names, options.seed)
    search = options.patterns, options.seed, options.progress
    found = find_patterns(reader, rows, labels, names, chosen, *search)
    patterns, by_class = found.patterns, found.by_class
    history = ImageHistory.of(BareClassifier(classifier, names), data.inputs, rows)
    record = Record.of(rows, labels, found.decisions, found.rows_with_pattern)
    own_splits = [
        data.splits[n] for n in ("test", "val") if data.has_own_splits and n in data.splits
    ]
    record = record.without(rows[history.seen], next(iter(own_splits), rows))
    regions = [one for own in by_class for one in own.regions]
    results = (
        trials.run(record, found.scores, chosen, patterns, regions, options.progress)
        if trials
        else Results()
    )
    if options.effects:
        _measure_effects(reader, by_class, patterns, options)
    del trials
    if options.namer == SIGLIP:
        embedder = _embedder(classifier, options, notes)
    if embedder is not None and (shown := listed_patterns(patterns)[: options.named]):
        phrases = VOCABULARY if isinstance(options.names, bool) else options.names
        guess_names(shown, patterns, list(phrases), embedder)
    sizes = {names[one.class_index]: len(one.rows) for one in by_class}
    if few := [name for name, size in sizes.items() if size < _FEW_IMAGES]:
        notes.append(
            f"With under {_FEW_IMAGES} images, {quote_all(few, 5)} may show chance patterns."
        )
    if missing := [names[at] for at in chosen if names[at] not in sizes]:
        notes.append(
            f"{len(missing):,} of {len(chosen):,} classes have too few images to audit, such as "
            f"{quote_all(missing[:3])}."
        )
    source = AuditedData(data.inputs.identity(), data.inputs.tensor_shape, history.is_complete)
    # A file's name can be private, and notes are saved and shown.
    notes = [*map(without_paths, notes), *map(without_example, data.left_out)]
    return Audit(
        classifier,
        names,
        found.dictionary,
        record,
        found.image_source,
        patterns,
        notes,
        source,
        results,
    )


def _embedder(classifier: FrozenClassifier, options: Options, notes: list[str]) -> Embedder | None:
    if not options.names or options.named == 0:
        return None
    is_default = options.names is True and options.namer == SIGLIP
    device = device_of(classifier)
    return load_namer(options.namer, is_default, device, options.cache, options.progress, notes)


def name_and_choose(
    own: Sequence[str], count: int, given: ClassLike | Iterable[ClassLike] | None
) -> tuple[list[str], list[int]]:
    """The names of a model's outputs, and which of them to audit."""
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
    reader: CellReader,
    by_class: Sequence[ClassPatterns],
    patterns: Sequence[Pattern],
    options: Options,
) -> None:
    def measure(own: ClassPatterns) -> list[tuple[float, float]]:
        rows = [one.rows[:_HIDDEN_IN] for one in own.regions]
        masks, counts = (
            torch.cat([one.masks[:_HIDDEN_IN] for one in own.regions]),
            [*map(len, rows)],
        )
        hidden, moved = drops(reader, own.class_index, torch.cat(rows), masks, options.seed)
        pairs = zip(hidden.split(counts), moved.split(counts), strict=True)
        return [(float(first.mean()), float(second.mean())) for first, second in pairs]

    waiting = iter(patterns)
    with progress_bar("Hiding patterns", len(patterns), options.progress) as bar:
        for effects in parallel.shared_map(measure, by_class):
            for pair, pattern in zip(effects, waiting, strict=False):
                pattern.effect, pattern.random_effect = pair
            bar.advance(len(effects))
