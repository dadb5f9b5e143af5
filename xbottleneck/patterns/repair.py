"""Repairing a classifier's last layer so that it no longer relies on some patterns.

A pattern's region is swapped between an image that has it and one of another class. That gives the
other image the pattern and takes it from the first, and both images get the same paste edge. The
directions in which such swaps move the features are projected out. A refit alone would learn again
whatever trace of the pattern is left, and a projection alone teaches the class no better reason.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from xbottleneck.backbone import saved_transforms
from xbottleneck.backbone.classifier import FrozenClassifier, Saved
from xbottleneck.backbone.onnx_export import to_onnx
from xbottleneck.backbone.probing import hooked, probe_input, same_output
from xbottleneck.base.devices import DeviceLike, placed
from xbottleneck.base.errors import DataError, UsageError
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.seeding import sample
from xbottleneck.base.text import percent, printable, quote, quote_all, table_text
from xbottleneck.data.dataset import Data
from xbottleneck.data.inputs import enlarged
from xbottleneck.data.splits import stratified
from xbottleneck.data.task import UNKNOWN_CLASS, Task, has_class, task_of
from xbottleneck.evaluation.results import ImageHistory, describe_history, with_rows
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.classifier import (
    BareClassifier,
    as_marks,
    check_names,
    match_labels,
)
from xbottleneck.patterns.dictionary import Dictionary, strong
from xbottleneck.patterns.results import Pattern

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit


# The most directions for a class, and the least size of one beside the first. A weaker one is as
# likely to carry the class's true evidence.
_DIRECTIONS, _LEAST_DIRECTION = 4, 0.2
# A narrow layer has fewer directions to spare.
_FEATURES_A_DIRECTION = 96
# The weights of staying near the model as it was, and of a pasted pattern not moving its class.
_ANCHOR, _INVARIANCE = 30.0, 1.0
# The weight of an image without its pattern. More restores its class, but also some of the pull.
_WITHOUT = 0.7

# For each class that is repaired: the swaps that are learnt from, and those kept for measuring.
_SWAPS, _CHECKED_SWAPS = 64, 32
# The training images in which its patterns are looked for.
_SOURCES = 48
_MOST_FITTED, _MOST_MEASURED = 20_000, 2000


class LastLayer:
    """Found by running the classifier, so it may be in a user's module or in our head."""

    def __init__(self, reader: CellReader) -> None:
        self._reader, classifier = reader, reader.classifier
        linear = [part for part in classifier.modules() if isinstance(part, nn.Linear)]
        calls: list[tuple[nn.Linear, Tensor]] = []
        x = probe_input(reader.shape, 2).to(reader.backbone.device)
        with torch.no_grad():
            with hooked(linear, lambda layer, given: calls.append((layer, given[0].clone())), True):
                logits = classifier.logits(x)
            for layer, given in reversed(calls):
                if isinstance(layer.weight, nn.Parameter) and given.numel() == 2 * given.shape[-1]:
                    own = nn.functional.linear(given.reshape(2, -1), layer.weight, layer.bias)
                    if same_output(as_classes(own.float()), logits, 1e-3):
                        self.layer = layer
                        return
        raise UsageError(
            "remove changes the model's last nn.Linear, but this model's logits do not come "
            "straight from one. Fit a head with xb.wrap_classifier, and audit that."
        )

    def features(self, x: Tensor) -> Tensor:
        """B×D, on the CPU."""
        seen: list[Tensor] = []
        watching = hooked([self.layer], lambda _, given: seen.append(given[0]), True)
        with torch.no_grad(), self._reader.rounding(), watching:
            self._reader.classifier(x)
        return seen[-1].reshape(len(x), -1).float().cpu()

    def weights(self) -> Tensor:
        """Outputs×(D + 1), with the bias last."""
        weight, own = self.layer.weight.float().cpu(), self.layer.bias
        bias = torch.zeros(len(weight)) if own is None else own.float().cpu()
        return torch.cat([weight, bias[:, None]], 1)

    def write(self, weights: Tensor) -> None:
        self.layer.weight.copy_(weights[:, :-1])
        if self.layer.bias is not None:
            self.layer.bias.copy_(weights[:, -1])


def as_classes(logits: Tensor) -> Tensor:
    """A single logit becomes that of the second of two classes."""
    return nn.functional.pad(logits, (1, 0)) if logits.shape[1] == 1 else logits


def logits_from(features: Tensor, weights: Tensor) -> Tensor:
    return as_classes(features @ weights[:, :-1].T + weights[:, -1])


class Swaps(NamedTuple):
    """The last layer's features of N pairs of images, before and after a swap. Each is N×D.

    Attributes:
        class_index: The pattern's class.
        sources: The rows that have the pattern, and
        hosts: those of other classes.
    """

    class_index: int
    sources: Tensor
    hosts: Tensor
    source: Tensor
    without: Tensor
    host: Tensor
    pasted: Tensor


def find_regions(
    reader: CellReader, dictionary: Dictionary, ids: Sequence[int], rows: Tensor, title: str
) -> tuple[Tensor, Tensor]:
    """Those of a class's rows that have some of its patterns, and an h×w mask of each."""
    weights = masks = torch.zeros(0, 1)
    if len(rows):
        class_index = int(dictionary.class_indices[ids[0]])
        cells = reader.read_all(rows, class_index)
        nearest, is_near = dictionary.nearest(cells.unit_features, class_index)
        # Even where it brings little evidence, since any trace that is left would be learnt again.
        masks = is_near & torch.isin(nearest, torch.tensor(ids))
        weights = strong(cells.evidence) * masks
    if not weights.any():
        raise DataError(f"No image here has the pattern {quote(title)}, so it cannot be removed.")
    has = weights.sum(1) >= 0.25 * weights.sum(1).square().sum() / weights.sum()
    return rows[has], masks[has].unflatten(1, reader.grid)


def swap(
    reader: CellReader,
    layer: LastLayer,
    class_index: int,
    sources: Tensor,
    masks: Tensor,
    hosts: Tensor,
) -> Swaps:
    """Each host is paired with a source, which are taken in turn."""
    turns, parts = torch.arange(len(hosts)) % len(sources), []
    own = torch.cat(list(reader.each(sources, lambda _, x: layer.features(x))))
    for at in torch.arange(len(hosts)).split(reader.batch_size):
        source, host = reader.load(sources[turns[at]]), reader.load(hosts[at])
        cover = enlarged(masks[turns[at]], source)
        images = source.lerp(host, cover), host, host.lerp(source, cover)
        parts.append(list(map(layer.features, images)))
    return Swaps(
        class_index, sources[turns], hosts, own[turns], *map(torch.cat, zip(*parts, strict=True))
    )


def hosts_among(rows: Tensor, classes: Tensor, class_index: int, seed: int) -> Tensor:
    """The rows of other classes, shuffled."""
    return sample(rows[~has_class(classes[rows], class_index)], None, seed)


def _basis(swaps: Sequence[Swaps]) -> Tensor:
    """D×r orthonormal directions: the main ones in which each pattern moves the features."""
    found = []
    for one in swaps:
        changes = torch.cat([one.pasted - one.host, one.source - one.without])
        _, sizes, directions = torch.linalg.svd(changes, full_matrices=False)
        most = min(max(changes.shape[1] // _FEATURES_A_DIRECTION, 2), _DIRECTIONS)
        found.append(directions[sizes >= _LEAST_DIRECTION * sizes[0]][:most])
    return torch.linalg.qr(torch.cat(found).T).Q


def projected(weights: Tensor, swaps: Sequence[Swaps]) -> Tensor:
    """Outputs×(D + 1) weights that see those directions as they are in images with no pattern."""
    basis, usual = _basis(swaps), torch.cat([one.host for one in swaps]).median(0).values
    dropped = weights[:, :-1] @ basis @ basis.T
    return weights - torch.cat([dropped, -(dropped @ usual)[:, None]], 1)


def refitted(
    weights: Tensor,
    swaps: Sequence[Swaps],
    features: Tensor,
    rows: Tensor,
    labels: Tensor,
    task: Task,
    has_bias: bool,
) -> Tensor:
    """From `projected`, on the rows' features and the swapped ones, and never along the basis."""
    start, basis = projected(weights, swaps), _basis(swaps)
    # An image that has the pattern is replaced by its copies without it.
    kept = ~torch.isin(rows, torch.cat([one.sources for one in swaps]))
    x = torch.cat([features[kept], *(one.pasted for one in swaps)])
    y = labels[torch.cat([rows[kept], *(one.hosts for one in swaps)])]
    mean, spread = features.mean(0) * has_bias, features.std(0).mean()
    step = torch.zeros_like(weights, requires_grad=True)

    def moved() -> Tensor:
        slopes = step[:, :-1] / spread
        slopes = slopes - slopes @ basis @ basis.T
        return start + torch.cat([slopes, (step[:, -1] * has_bias - slopes @ mean)[:, None]], 1)

    def loss() -> Tensor:
        optimizer.zero_grad()
        now = moved()
        total = task.loss(logits_from(x, now), y) + _ANCHOR * step[:, :-1].square().sum()
        for one in swaps:
            total = total + _WITHOUT * task.loss(logits_from(one.without, now), labels[one.sources])
            moves = logits_from(one.pasted, now) - logits_from(one.host, now)
            moves = moves if task.many_labels else moves - moves.mean(1, keepdim=True)
            total = total + _INVARIANCE * moves[:, one.class_index].square().sum()
        (total / len(x)).backward()
        return total / len(x)

    optimizer = torch.optim.LBFGS(
        [step], max_iter=100, history_size=10, line_search_fn="strong_wolfe"
    )
    with torch.enable_grad():
        optimizer.step(loss)
    return moved().detach()


class Change(NamedTuple):
    """One rate before and after a repair, and how many cases it rests on."""

    what: str
    before: float
    after: float
    size: int


class _Graph(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (self.model(x),)


class Repaired(BareClassifier):
    """What `Audit.remove` gives. Calling it gives logits, and it prints as its `changes`.

    Attributes:
        classes: The class names.
        changes: A `Change` for each thing that the repair mended or cost.
        notes: What to know before believing them.
    """

    saved_as = "repaired"

    def __init__(
        self,
        classifier: FrozenClassifier,
        classes: Sequence[str],
        changes: list[Change],
        notes: list[str],
    ) -> None:
        super().__init__(classifier, classes)
        self.changes, self.notes = changes, notes
        self.eval()

    @property
    def model(self) -> nn.Module:
        """A model of the audited one's own kind, in which only the last linear layer differs."""
        return self.classifier.wrapped or self.backbone.net

    def to_dict(self) -> dict[str, Any]:
        return {**self._results(), "setup": self.setup.to_dict()}

    def _results(self) -> dict[str, Any]:
        return {"changes": [change._asdict() for change in self.changes], "notes": self.notes}

    def __repr__(self) -> str:
        rows = [
            [printable(one.what), percent(one.before), percent(one.after), f"{one.size:,}"]
            for one in self.changes
        ]
        table = table_text([["", "before", "after", "of"], *rows], {1, 2, 3})
        return "\n".join([table, "", *self.notes, str(self.setup)])

    def to_onnx(self, corrections: bool) -> bytes:
        shape, about = self.backbone.input_shape or (), {"classes": self.classes}
        preprocessing = saved_transforms.describe(self.backbone.preprocessing)
        facts = {**about, "many_labels": self.many_labels, "preprocessing": preprocessing}
        return to_onnx(_Graph(self), lambda n: {"input": probe_input(shape, n)}, ["logits"], facts)

    def config(self) -> dict[str, Any]:
        return {"model": self.saved_as, **super().config(), **self._results()}

    @classmethod
    def from_config(cls, config: dict[str, Any], saved: Saved) -> Self:
        changes = [Change(**change) for change in config["changes"]]
        return cls(cls.saved_classifier(config, saved), config["classes"], changes, config["notes"])


def remove(
    audit: Audit,
    patterns: Sequence[Pattern],
    data: Data | None,
    refit: bool,
    seed: int,
    device: DeviceLike,
    progress: bool,
) -> Repaired:
    classifier, task = FrozenClassifier.copying(audit), task_of(audit.many_labels)
    inputs = audit.require_images().inputs if data is None else data.inputs
    labels, fitted, measured = _rows(audit, data, task, seed)
    is_refitted = refit and data is not None and bool(task.is_known(labels[fitted]).any())
    if is_refitted:
        _require_every_class(audit.classes, labels[fitted])
    by_class: dict[int, list[Pattern]] = defaultdict(list)
    for pattern in patterns:
        by_class[audit.classes.index(pattern.class_name)].append(pattern)
    with placed(classifier, device), torch.no_grad():
        reader = CellReader(classifier, inputs, len(fitted), audit.dictionary.mean)
        layer = LastLayer(reader)
        rows = torch.cat([fitted, measured]) if data is not None else measured
        total = len(rows) + len(by_class) * (_SWAPS + _CHECKED_SWAPS)
        with progress_bar("Repairing", total, progress) as bar:
            parts = []
            for part in reader.each(rows, lambda _, x: layer.features(x)):
                parts.append(part)
                bar.advance(len(part))
            features, before = torch.cat(parts), layer.weights()
            classes = labels.clone()
            decisions = task.decide(logits_from(features, before)).to(labels)
            if data is not None:
                check_names(audit.classes, labels[rows], decisions)
            classes[rows] = labels[rows].where(labels[rows] != UNKNOWN_CLASS, decisions)
            classes = audit.record.classes if data is None else classes
            regions = {}
            for class_index, own in by_class.items():
                mine = [one[has_class(classes[one], class_index)] for one in (fitted, measured)]
                tried = torch.cat([mine[0][:_SOURCES], mine[1][:_CHECKED_SWAPS]])
                ids = [pattern.id for pattern in own]
                regions[class_index] = find_regions(
                    reader, audit.dictionary, ids, tried, own[0].title
                )
            reserved = torch.cat([_held_out(sources, measured) for sources, _ in regions.values()])
            is_learnt = ~torch.isin(fitted, reserved)
            taught, checked = [], {}
            for class_index, (sources, masks) in regions.items():
                held = torch.isin(sources, reserved)
                hosts = hosts_among(fitted[is_learnt], classes, class_index, seed)
                if held.all() or not len(hosts):
                    raise DataError(
                        "remove needs more images that have the pattern, and some of other classes."
                    )
                hosts = hosts[torch.arange(_SWAPS) % len(hosts)]
                taught.append(swap(reader, layer, class_index, sources[~held], masks[~held], hosts))
                hosts = hosts_among(measured, classes, class_index, seed)[:_CHECKED_SWAPS]
                if held.any() and len(hosts):
                    checked[class_index] = swap(
                        reader, layer, class_index, sources[held], masks[held], hosts
                    )
                bar.advance(_SWAPS + _CHECKED_SWAPS)
        if is_refitted:
            learnt = fitted[is_learnt]
            given = features[: len(fitted)][is_learnt], learnt, labels, task
            after = refitted(before, taught, *given, layer.layer.bias is not None)
        else:
            learnt = torch.cat([rows for one in taught for rows in (one.sources, one.hosts)])
            after = projected(before, taught)
        layer.write(after)
        both = before, layer.weights()
    classifier.trained_on = with_rows(classifier.trained_on, inputs, learnt)
    names = {
        class_index: ", ".join(pattern.title for pattern in own)
        for class_index, own in by_class.items()
    }
    held_features, truth = features[len(rows) - len(measured) :], labels[measured]
    changes = _changes(audit, task, both, names, checked, held_features, truth)
    notes = _notes(is_refitted, ImageHistory.of(audit.network, inputs, measured))
    notes += [
        f"Too few images have {titles} to hold any out, so its removal was not measured."
        for class_index, titles in names.items()
        if class_index not in checked
    ]
    return Repaired(classifier, audit.classes, changes, notes)


def _held_out(sources: Tensor, measured: Tensor) -> Tensor:
    """Of the rows that have a pattern, the held-out ones; or if there are none, every fourth."""
    is_held = torch.isin(sources, measured)
    return sources[is_held] if is_held.any() else sources[1::4]


def _changes(
    audit: Audit,
    task: Task,
    both: tuple[Tensor, Tensor],
    titles: dict[int, str],
    checked: dict[int, Swaps],
    held: Tensor,
    truth: Tensor,
) -> list[Change]:
    """From the weights before and after, and the features and labels of the held-out images."""

    def change(what: str, x: Tensor, hits: Callable[[Tensor], Tensor]) -> Change:
        found = [hits(task.decide(logits_from(x, weights))).float() for weights in both]
        return Change(what, float(found[0].mean()), float(found[1].mean()), len(found[0]))

    changes = []
    for class_index, own in titles.items():
        name, is_owner = audit.classes[class_index], functools.partial(has_class, index=class_index)
        if swaps := checked.get(class_index):
            changes += [
                change(f"Other classes, given {own}, are called {name}", swaps.pasted, is_owner),
                change(f"{name} is recognised with {own} covered", swaps.without, is_owner),
            ]
        if (mine := has_class(truth, class_index)).any():
            changes.append(change(f"{name} is recognised as it is", held[mine], is_owner))
    if (known := truth != UNKNOWN_CLASS).any():
        count, total = len(audit.classes) - len(_lacking(audit.classes, truth)), len(audit.classes)
        which = "all classes" if count == total else f"only {count:,} of {total:,} classes"
        changes.append(change(f"Accuracy, {which}", held, lambda got: (got == truth)[known]))
    old = task.decide(logits_from(held, both[0]))
    same = change("Decisions that are the original's", held, lambda got: (got == old).flatten())
    return [*changes, same]


def _rows(audit: Audit, data: Data | None, task: Task, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """The labels, the rows to learn from, and others to measure on."""
    if data is None:
        labels, held = audit.record.labels, None
        fitted = audit.record.rows[
            torch.isin(audit.record.rows, audit.require_images().inputs.available())
        ]
    else:
        labels, notes = match_labels(data, audit.classes, audit.many_labels)
        if task.is_known(data.labels).any() and not task.is_known(labels).any():
            raise DataError(f"None of the data's labels is a class of the model. {' '.join(notes)}")
        labels, fitted = labels.long(), data.rows("train" if "train" in data.splits else "all")
        held = next((data.rows(name) for name in ("test", "val") if name in data.splits), None)
    if held is None or torch.isin(held, fitted).any():
        groups = None if data is None or data.groups is None else data.groups[fitted].tolist()
        is_held = torch.from_numpy(stratified(labels[fitted].numpy(), seed, groups) == "test")
        fitted, held = fitted[~is_held], fitted[is_held]
    if not len(held):
        raise DataError("remove needs enough images to hold some out, and measure the repair on.")
    return labels, sample(fitted, _MOST_FITTED, seed), sample(held, _MOST_MEASURED, seed)


def _lacking(names: Sequence[str], labels: Tensor) -> list[str]:
    present = as_marks(labels, len(names)).any(0).tolist()
    return [name for name, is_present in zip(names, present, strict=True) if not is_present]


def _require_every_class(names: Sequence[str], labels: Tensor) -> None:
    if lacking := _lacking(names, labels):
        raise DataError(
            f"The training images have none of the model's class {quote_all(lacking, 5)}, so a "
            "refit would teach it never to name that. Give images of every class, under the "
            "model's names; or pass refit=False, to only project the patterns out."
        )


def _notes(is_refitted: bool, history: ImageHistory) -> list[str]:
    notes = [
        f"Measured on {len(history.seen):,} images that the repair did not learn from. For the "
        f"original model, they are {describe_history(history.counts)}.",
        "They may still have the pattern. Where it helped, a fall in accuracy is the price of no "
        "longer using it; the gain shows on images without it.",
    ]
    if not is_refitted:
        notes.append("With labelled data, the last layer is refitted too, which restores more.")
    return notes
