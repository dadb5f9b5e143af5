"""What a command prints without ``--details``: the answer first, and about one screen in all."""

import itertools
import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Sequence
from functools import singledispatch
from typing import Any

import xbottleneck as xb
from xbottleneck.auditing.display import audit_summary
from xbottleneck.base import registry
from xbottleneck.base.text import and_more, joined, percent, printable, signed, table_text
from xbottleneck.concepts.reading import certainty, reliability_of
from xbottleneck.debate.metrics import BY_ROUND
from xbottleneck.debate.results import transcript_of
from xbottleneck.evaluation.confusion import Confusion
from xbottleneck.evaluation.results import HELD_OUT, metric_table
from xbottleneck.models.declaration import Setup
from xbottleneck.repair.verdict import HEADINGS
from xbottleneck.saliency.presenting import BETTER, accuracy_sentence

_WIDTH, _MOST_ROWS = 100, 8
# The first of these metrics that was measured is the answer.
_ANSWERS = {
    "faithfulness": "Faithfulness (the debate's verdict is the predicted class)",
    HELD_OUT: "Held-out accuracy",
    "accuracy": "Accuracy",
    "agreement": "Agreement with your classifier",
}
# If many metrics were measured, these are listed, along with those of plugins.
_MAIN_METRICS = {*_ANSWERS, "majority_accuracy", "plain_accuracy", "intervened_accuracy"}
_MAIN_METRICS |= {"concept_accuracy", "surrogate_agreement", "faithfulness_unargued"}


@singledispatch
def summary(result: object) -> str:
    """A result in short. Warnings that could make the answer wrong are never left out."""
    return str(result)


summary.register(xb.Audit, audit_summary)
summary.register(Setup, lambda setup: setup.warning)


def wrapped(text: str) -> str:
    """Wrap the sentences. Tables are indented, and an option stays with its value for copying."""
    width, lines = min(shutil.get_terminal_size((_WIDTH, 24)).columns, _WIDTH), []
    for line in text.split("\n"):
        tied = re.sub(r"--[\w-]+ ('[^']*'|\S+)", lambda found: found[0].replace(" ", "\0"), line)
        filled = textwrap.fill(tied, width, break_long_words=False, break_on_hyphens=False)
        lines.append(line if line.startswith(" ") else filled.replace("\0", " "))
    return "\n".join(lines)


def _blocks(*blocks: Sequence[str]) -> str:
    return "\n\n".join(filter(None, ("\n".join(filter(None, lines)) for lines in blocks)))


def _clipped(text: str, most: int = _MOST_ROWS) -> str:
    """Cut each table in a text to its header and ``most`` rows."""
    lines = []
    for is_table, group in itertools.groupby(text.split("\n"), lambda line: line.startswith(" ")):
        rows = list(group)
        is_long = is_table and len(rows) > most + 2
        lines += [*rows[: most + 1], "  ..."] if is_long else rows
    return "\n".join(lines)


def _narrowed(rows: Sequence[Sequence[str]], names: int) -> str:
    """A table of figures, without the last columns if they do not fit."""
    for end in range(len(rows[0]), names, -1):
        text = table_text([row[:end] for row in rows], range(names, end))
        if max(map(len, text.split("\n"))) <= _WIDTH or end == names + 1:
            return text
    return table_text(rows)


@summary.register
def _repair(result: xb.Repaired) -> str:
    # The swap tests come first, then the groups from the worst, and the overall accuracy last.
    real = [one for one in result.changes if one.what.startswith("Accuracy")]
    swaps = itertools.takewhile(lambda one: not one.what.startswith("Accuracy"), result.changes)
    rows = [
        [printable(one.what), f"{one.before:.0%}", f"{one.after:.0%}", f"{one.size:,}"]
        for one in (*list(swaps)[:6], *real[:-1][:2], *real[-1:])
    ]
    return _blocks(
        [printable(f"{HEADINGS[result.verdict]}. {result.reason}")],
        [table_text([["", "before", "after", "images"], *rows], {1, 2, 3})] if rows else [],
        [*map(printable, result.notes), result.setup.warning],
    )


@summary.register
def _evaluation(result: xb.Evaluation) -> str:
    where, shown = f"{result.heading[0].lower()}{result.heading[1:]}", list(result)
    answer = f"{len(result):,} metrics were measured {where}."
    if name := next((name for name in _ANSWERS if name in result), None):
        low, high = result.intervals.get(name, (None, None))
        span = (
            "" if low is None or high is None else f" (95% CI {100 * low:.1f} to {100 * high:.1f})"
        )
        if name == HELD_OUT:
            size = result.size - result.image_history["seen"]
            where = f"on {size:,} inputs.\nThe other figures are {where}"
        answer = f"{_ANSWERS[name]} is {percent(result[name])}{span} {where}."
        if name in result.controls:
            answer += f" The random control scores {percent(result.controls[name])}."
        shown.remove(name)
    elif len(result) == 1:
        answer = printable(f"{shown[0]} is {result[shown[0]]:.3f} {where}.")
    if (total := len(shown)) > _MOST_ROWS:
        known = registry.installed().components["metrics"]
        ours = {name for name, one in known.items() if one.package == "xbottleneck"}
        shown = [name for name in shown if name in _MAIN_METRICS or name not in ours] or shown
    lines, more = [], and_more(total - len(shown), "metrics, which --details shows")
    if isinstance(result.confusion, Confusion) and (mistakes := result.confusion.mistakes[:2]):
        each = [f"{true} predicted as {given} ({count:,})" for true, given, count in mistakes]
        lines.append(f"Most common mistakes: {'; '.join(each)}.")
    notes = [note for note in result.notes if not note.startswith(BY_ROUND)]
    for title, values in (
        ("Labels with the lowest F1", result.per_label.get("label_f1", {})),
        ("Least accurate concepts", result.per_concept.get("concept_accuracy", {})),
    ):
        if each := [
            f"{name} ({values[name]:.0%})" for name in sorted(values, key=values.__getitem__)[:3]
        ]:
            lines.append(f"{title}: {', '.join(each)}.")
    return _blocks(
        [answer],
        [metric_table(result, shown, 3) + more] if shown else [],
        [*map(printable, lines + notes), result.setup.warning if result.setup else ""],
    )


@summary.register
def _explanation(result: xb.Explanation) -> str:
    if not result.concepts:
        return str(result)
    answer, table, *remarks = str(result).split("\n\n")
    largest = sorted(result.concepts, key=lambda one: -abs(one.effect))
    shown = list(dict.fromkeys([one for one in largest if one.corrected][:3] + largest))[
        :_MOST_ROWS
    ]
    rows = [["concept", "value", "effect", "probability", "validation accuracy"]] + [
        [printable(c.name), printable(c.value), signed(c.effect), certainty(c), reliability_of(c)]
        for c in sorted(shown, key=lambda one: -one.effect)
    ]
    key, more = table.partition("\n")[0], and_more(len(largest) - len(shown), "concepts")
    return _blocks([answer], [key, table_text(rows, {2}) + more], remarks)


@summary.register
def _explanations(result: xb.Explanations) -> str:
    counts = Counter(result.to_frame().iloc[:, 1] if result else ())
    each = [f"{printable(name or 'no label')} ({count:,})" for name, count in counts.most_common(4)]
    what = "Most common predictions" if len(counts) > len(each) else "Predictions"
    table, _, notes = str(result[:12]).partition("\n\n")
    more = and_more(len(result) - 12, "images. To write them all to a CSV file, use --out.")
    return _blocks(
        [f"{what} for {len(result):,} images: {', '.join(each)}."], [table + more], [notes]
    )


@summary.register
def _debate(result: xb.Debate) -> str:
    words = transcript_of(result)
    rows = [[*row[:4], *row[5:]] for row in words.table()]  # without the running total
    key = "A weight is in logits, and is positive if it supports the predicted class."
    return _blocks(
        [words.reason(), *words.claims(), words.warning()],
        [table_text(rows, {0, 3}), key] if rows[1:] else [],
        list(map(printable, result.notes)),
    )


@summary.register
def _comparison(result: xb.Comparison) -> str:
    ranks, is_single = result.ranks(), len(result.setups) == 1
    if ranks["mean rank"].isna().all():  # no metric says which is better
        return str(result)
    cells = {(r["model"], r["explainer"], r.get("metric")): r for r in result.records()}
    metrics = [n for n in result.metrics if not (n in result.traits and result.traits[n].is_cost)]
    controls = {(row.model, row.explainer) for row in result.rows if row.is_control}
    better = [BETTER[result.metrics[name]] for name in metrics]
    rows, answers = [["model", "explainer", "mean rank", *metrics], ["", "", "", *better]], []
    for model in ranks.index.unique("model"):
        own = ranks.loc[model]["mean rank"]
        names = {n: n + " (control)" * ((model, n) in controls) for n in own.index}
        best = [names[name] for name in own.index[own == own.min()]]
        claim = (
            f"{'tie for' if best[1:] else 'has'} the best mean rank"
            if len(own) > 1
            else "was measured"
        )
        if best:
            answers.append(
                f"{joined(best)} {claim} on {model}, over {len(result.images):,} images."
            )
        for name, rank in own.items():
            lines = [cells.get((model, name, metric), {}) for metric in metrics]
            means = [
                f"{r['mean']:z.3f}{'*' if r.get('significant') else ' '}" if r else ""
                for r in lines
            ]
            rows.append([model, names[name], f"{rank:.1f}", *means])
    key = f"* marks a significant difference from {result.reference}."
    if not any(line.get("significant") for line in cells.values() if line.get("metric") in metrics):
        key = f"None differs significantly from {result.reference}, so the order may be chance."
        key *= any("difference" in line for line in cells.values())
    notes = [accuracy_sentence(m, own) for m, own in result.accuracy.items() if own is not None]
    notes += [
        f"{r.explainer} on {r.model}: {n}" for r in result.rows for n in (r.failure, *r.notes) if n
    ]
    notes += [
        "Some rows are reused from an earlier run. To measure them again, use --overwrite."
    ] * any(row.is_reused for row in result.rows)
    notes += [f"{model}: {one.warning}" for model, one in result.setups.items() if one.warning]
    table = _narrowed([list(map(printable, row[is_single:])) for row in rows], 2 - is_single)
    return _blocks(
        list(map(printable, [*answers, key])), [table], list(map(printable, notes + result.notes))
    )


@summary.register
def _study(result: xb.Study) -> str:
    first = result.tables[0]
    rows = [list(map(printable, row)) for row in first.rows]
    return _blocks([f"{first.title}:"], [_narrowed(rows, 2)])


@summary.register
def _checks(result: xb.Checks) -> str:
    table, is_split, _ = str(result).partition("\n\n")
    return _blocks([result.summary()], [_clipped(table)] * bool(is_split))


def inspection(data: xb.Data, check: xb.DataCheck) -> str:
    counts: dict[str, Any] = data.to_dict()
    splits = ", ".join(f"{size:,} {name}" for name, size in counts["splits"].items())
    kind = "labels" if data.task.many_labels else "classes"
    concepts = f" and {len(data.concepts):,} concept{'s' * (len(data.concepts) > 1)}" * bool(
        data.concepts
    )
    sizes = sorted((sum(own.values()), name) for name, own in counts["classes"].items())
    lines = [f"Read {len(data):,} images ({splits}), with {len(data.classes):,} {kind}{concepts}."]
    tables = [block for block in str(data).split("\n\n") if block.startswith(" ")]
    if len(sizes) > 3:
        (least, rarest), (most, commonest) = sizes[0], sizes[-1]
        lines.append(f"Class sizes range from {least:,} ({rarest}) to {most:,} ({commonest}).")
        tables = [table for table in tables if not table.startswith("  class ")]
    return _blocks(
        [check.answer(), _clipped(check.copies_text(), 1)],
        list(map(printable, [*lines, *data.left_out, *data.notes])),
        *([table if table.startswith("  taken as") else _clipped(table, 4)] for table in tables),
    )
