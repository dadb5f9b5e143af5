"""An audit in words, and its patterns as rows of crops."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from xbottleneck.base.errors import UsageError
from xbottleneck.base.text import percent, printable, signed, table_text, without_paths
from xbottleneck.display.canvas import AGAINST, FAINT, short
from xbottleneck.evaluation.results import describe_history
from xbottleneck.patterns.classifier import ClassLike
from xbottleneck.patterns.results import ConfusedPair, Pattern
from xbottleneck.patterns.search import EXAMPLES

if TYPE_CHECKING:
    from xbottleneck.patterns.model import Audit


CAUTION = (
    "An audit cannot show that a model is free of shortcuts: it sees only these images, and misses "
    "what is faint or spread over the whole picture."
)
KEY = (
    "Share is of the class's evidence. Effect is the fall in its logit when the pattern is hidden, "
    "and random that for the same area elsewhere. A name with ? is a machine's guess."
)
_MOST_CLASSES = 10

_MOST_ROWS, _ROW = 12, 1.3


def headline(audit: Audit) -> str:
    if not (suspects := audit.suspects):
        return "No pattern stands out as a shortcut. Look through each class's crops to judge."
    first, count = suspects[0], len(suspects)
    some = "1 pattern may be a shortcut" if count == 1 else f"{count} patterns may be shortcuts"
    return (
        f"{some}. Look first at {first.title}, which brings {first.share:.0%} of the evidence for "
        f"{printable(first.class_name)}."
    )


def facts(pattern: Pattern) -> list[str]:
    lines = [
        f"{pattern.share:.0%} of the evidence, in {pattern.coverage:.0%} of the class's images"
    ]
    if pattern.effect is not None and pattern.random_effect is not None:
        effects = (signed(-effect) for effect in (pattern.effect, pattern.random_effect))
        lines.append("Hiding it moves the logit by {}; hiding elsewhere, by {}".format(*effects))
    return lines


def pattern_rows(patterns: Sequence[Pattern]) -> list[list[str]]:
    """A table with its header first."""
    has_effects = any(pattern.effect is not None for pattern in patterns)
    rows = [["pattern", "class", "share", "in images", *["effect", "random"] * has_effects]]
    for one in patterns:
        effects = [
            f"{effect:z.2f}" for effect in (one.effect, one.random_effect) if effect is not None
        ]
        shares = f"{one.share:.0%}", f"{one.coverage:.0%}"
        rows.append([one.title, printable(one.class_name), *shares, *effects])
    return rows


def confusion(pair: ConfusedPair) -> str:
    why = f", mostly for {pair.behind.title}" if pair.behind else ""
    return printable(
        f"{pair.true_class} is called {pair.predicted_class} in {pair.mistakes:,} of its audited "
        f"images ({pair.rate:.0%}){why}."
    )


def remarks(audit: Audit) -> list[str]:
    stability, accuracy = audit.stability, audit.accuracy
    counts, held_out = audit.image_history.counts, audit.held_out_accuracy
    right = "" if accuracy is None else f" The model is right on {percent(accuracy)} of them."
    if held_out is not None:
        right = (
            f" The model is right on {percent(held_out)} without those that it was trained on, and "
            f"on {percent(accuracy)} with them."
        )
    return [
        f"{len(audit.patterns):,} patterns were found in {len(audit.record.rows):,} images, "
        f"{describe_history(counts)}.{right}",
        f"They come back with an overlap of {stability['seeds']:.0%} from another seed, and of "
        f"{stability['halves']:.0%} from half of the images.",
        *(printable(without_paths(note)) for note in audit.notes),
        CAUTION,
    ]


def audit_text(audit: Audit) -> str:
    blocks, numbers = [headline(audit), str(audit.setup)], range(2, 6)
    if suspects := audit.suspects:
        reasons = ["why it is suspect", *(pattern.suspect or "" for pattern in suspects)]
        rows = [[*row, why] for row, why in zip(pattern_rows(suspects), reasons, strict=True)]
        blocks.append(table_text(rows, range(2, len(rows[0]) - 1)))
    largest = [
        pattern for own in list(audit.by_class.values())[:_MOST_CLASSES] for pattern in own[:3]
    ]
    rest = len(audit.by_class) - _MOST_CLASSES
    more = f"\n  ... and {rest:,} more classes" if rest > 0 else ""
    blocks += [
        "What each class relies on most:",
        table_text(pattern_rows(largest), numbers) + more,
        KEY,
    ]
    if audit.confusions:
        blocks.append("\n".join(map(confusion, audit.confusions)))
    return "\n\n".join([*blocks, "\n".join(remarks(audit))])


def draw(figure: Figure, audit: Audit, which: ClassLike | Iterable[Pattern] | None = None) -> None:
    title, patterns = "Patterns that the model relies on", audit.suspects
    if isinstance(which, str | int):
        patterns = audit[which]
    elif which is not None:
        patterns = list(map(audit.pattern, which))
    elif patterns:
        title = "Possible shortcuts: should the class depend on what these crops show?"
    else:
        patterns = sorted(audit.patterns, key=lambda pattern: -pattern.share)[:_MOST_ROWS]
    if not patterns:
        raise UsageError("There are no patterns to draw: that class was not audited.")
    figure.set_size_inches(12.4, _ROW * len(patterns) + 0.8)
    figure.suptitle(title, fontsize=14, fontweight="bold")
    key = "Each crop is from another image. A name with ? is a machine's guess."
    figure.supxlabel(key, fontsize=9, color=FAINT)
    ratios = [3.6] + [1] * EXAMPLES
    grid = figure.subplots(len(patterns), EXAMPLES + 1, squeeze=False, width_ratios=ratios)
    for (label, *cells), pattern in zip(grid, patterns, strict=True):
        for axes in (label, *cells):
            axes.set_axis_off()
        for axes, example in zip(cells, pattern.examples, strict=False):
            axes.imshow(example.image)
        heading = f"{short(pattern.class_name, 26)}: {short(pattern.title, 26)}"
        label.text(0, 0.98, heading, va="top", fontweight="bold", in_layout=False)
        label.text(0, 0.78, "\n".join(facts(pattern)), va="top", size=9, in_layout=False)
        if pattern.suspect:
            reason = textwrap.fill(f"Suspect: {pattern.suspect}.", 62)
            label.text(0, 0.44, reason, va="top", size=9, color=AGAINST, in_layout=False)
