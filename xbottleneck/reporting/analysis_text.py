"""The analyses of a concept model, as plain text."""

import functools
import math
from collections import Counter
from statistics import fmean

from xbottleneck.names import printable
from xbottleneck.reporting.summary import percent
from xbottleneck.reporting.text import table_text
from xbottleneck.results.analyses import (
    Alignment,
    Curves,
    InformationPlane,
    Neighbours,
    Probes,
    Projection,
)


def _spaced(count: int, most: int) -> list[int]:
    return sorted({round(step * (count - 1) / (most - 1)) for step in range(most) if count})


@functools.singledispatch
def analysis_text(result: object) -> str:
    raise TypeError(f"There is no text for a {type(result).__name__}.")


@analysis_text.register
def _alignment(result: Alignment) -> str:
    headline = (
        f"Concept alignment ({result.mode} mode, {result.size:,} inputs): {result.score:.4f}; "
        f"with shuffled labels, {result.floor:.4f}"
    )
    return "\n".join([headline, *result.notes])


@analysis_text.register
def _curves(result: Curves) -> str:
    count = len(result.curves[0].accuracy)
    steps = _spaced(count, 13 if count <= 13 else 9)
    rows = [["model", "policy", "answers", *map(str, steps)]]
    for curve in result.curves:
        names = map(printable, (curve.model, curve.policy, curve.answers))
        rows.append([*names, *(f"{100 * curve.accuracy[step]:.1f}" for step in steps)])
    title = f"Accuracy (%) on {result.size:,} inputs, by the number of {result.by}s corrected:"
    return f"{title}\n\n{table_text(rows, range(3, len(rows[0])))}"


def saturation(result: InformationPlane) -> str:
    if min(result.inputs, default=0) < math.log2(result.size) - 0.25:
        return ""
    return "The estimate is at its ceiling, as it tells every input apart. Raise variance=."


@analysis_text.register
def _plane(result: InformationPlane) -> str:
    rows = [["epoch", "inputs", "class", "concepts"]]
    for at in _spaced(len(result.epochs), 10):
        bits = (f"{part[at]:.3f}" for part in (result.inputs, result.labels, result.concepts))
        rows.append([str(result.epochs[at]), *bits])
    title = f"Bits in the bottleneck, on {result.size:,} inputs:"
    return "\n\n".join([title, table_text(rows, range(4)), saturation(result)]).rstrip()


@analysis_text.register
def _probes(result: Probes) -> str:
    columns = result.accuracy, result.floor, result.features
    rows = [["held-out concept", "from the bottleneck", "commonest value", "from the features"]]
    rows += [[printable(name), *(percent(c[name]) for c in columns)] for name in result.accuracy]
    rows.append(["(mean)", *(percent(fmean(column.values())) for column in columns)])
    return table_text(rows, {1, 2, 3})


def neighbour_summary(result: Neighbours) -> str:
    if result.agreement is None:
        return "No true values are known."
    return (
        f"A neighbour shares the true value {percent(result.agreement)} of the time; "
        f"by chance, {percent(result.chance)}."
    )


@analysis_text.register
def _neighbours(result: Neighbours) -> str:
    rows = [
        [
            f"{printable(own)}:",
            *(f"{printable(v)} (row {r})" for v, r in zip(rest, found, strict=True)),
        ]
        for (own, *rest), found in zip(result.values, result.rows.tolist(), strict=True)
    ]
    title = f"Nearest in {printable(result.concept)}:"
    return "\n\n".join([title, table_text(rows), neighbour_summary(result)])


@analysis_text.register
def _projection(result: Projection) -> str:
    counts = ", ".join(f"{count:,} {value}" for value, count in Counter(result.values).items())
    return printable(f"A t-SNE of {result.concept} ({counts}). Draw it with .plot().")
