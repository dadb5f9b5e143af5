"""A comparison's figures as text, as LaTeX, as a chart and as a page."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from xbottleneck.base.statistics import Estimate
from xbottleneck.base.text import joined, printable, quote, table_text
from xbottleneck.confounds.groups import interval_text
from xbottleneck.display import canvas
from xbottleneck.display.canvas import FOR, OTHER, short
from xbottleneck.evaluation.section import packed

BETTER = {True: "higher wins", False: "lower wins", None: ""}
_ARROWS = {True: r" $\uparrow$", False: r" $\downarrow$", None: ""}
_PANELS_ACROSS = 4


def accuracy_sentence(model: str, accuracy: Estimate) -> str:
    score = f"{accuracy:.0%} ({interval_text(accuracy)})"
    return f"{model} has an accuracy of {score} on {accuracy.size:,} images."


# A model and an explainer.
Key = tuple[str, str]


class _Table(NamedTuple):
    """Cells of text, after two columns of names.

    Attributes:
        at_once: How many columns of figures fit a terminal.
    """

    title: str
    header: list[list[str]]
    rows: list[list[str]]
    at_once: int

    def text(self) -> str:
        parts = [f"{self.title}:"]
        for start in range(2, max(len(self.header[0]), 3), self.at_once):
            rows = [row[:2] + row[start : start + self.at_once] for row in self.header + self.rows]
            rows = [row for at, row in enumerate(rows) if start == 2 or not at or any(row[2:])]
            cells = [list(map(printable, row)) for row in rows]
            parts.append(table_text(cells, range(2, len(rows[0]))))
        return "\n\n".join(parts)


@dataclass(frozen=True)
class Summary:
    """The figures of a `Comparison`. ``count`` is the number of images."""

    records: list[dict[str, Any]]
    metrics: dict[str, bool | None]
    count: int
    reference: str
    ranks: pd.DataFrame
    agreement: pd.DataFrame
    accuracy: Mapping[str, Estimate | None]
    controls: set[Key]
    reused: set[Key]
    notes: list[str]

    @cached_property
    def _lines(self) -> dict[Key, dict[Any, dict[str, Any]]]:
        """Each row's records by metric. A failure is under None."""
        lines: dict[Key, Any] = {}
        for line in self.records:
            lines.setdefault((line["model"], line["explainer"]), {})[line.get("metric")] = line
        return lines

    def _having(self, value: str) -> list[str]:
        return [
            n for n in self.metrics if any(value in r and r["metric"] == n for r in self.records)
        ]

    def _best(self, model: str, metric: str) -> list[str]:
        ranks = self.ranks[metric].get(model) if metric in self.ranks else None
        return [] if ranks is None else list(ranks.index[ranks == ranks.min()])

    def _label(self, key: Key) -> str:
        if failed := self._lines[key].get(None):
            return f"{key[1]} ({'failed' if failed['applies'] else 'not applicable'})"
        return key[1] + " (control)" * (key in self.controls) + " (reused)" * (key in self.reused)

    def headlines(self) -> list[str]:
        """Each model's accuracy, and who wins on it."""
        lines = []
        for model in dict.fromkeys(model for model, _ in self._lines):
            if (own := self.accuracy.get(model)) is not None:
                lines.append(accuracy_sentence(model, own))
            wins: dict[str, list[str]] = {}
            for name in ["mean rank", *self.ranks.columns[:-1]]:
                if 0 < len(best := self._best(model, name)) < len(self.ranks.loc[model]):
                    wins.setdefault(self._winners(model, best), []).append(name)
            said = [f"{who} best on {joined(names)}." for who, names in wins.items()]
            lines += [f"For the model {quote(model)}, {' '.join(said)}"] if said else []
        return list(map(printable, lines))

    def _winners(self, model: str, names: list[str]) -> str:
        named = [name + " (a control)" * ((model, name) in self.controls) for name in names]
        if len(named) > 3:
            return f"{len(named)} explainers are equally"
        return f"{joined(named)} {'is' if len(named) == 1 else 'are equally'}"

    def _table(self, title: str, value: str, cell: Callable[[dict[str, Any]], str]) -> _Table:
        names, rows = self._having(value), []
        for key, lines in self._lines.items():
            cells = [cell(lines[name]) if value in lines.get(name, ()) else "" for name in names]
            rows += [[key[0], self._label(key), *cells]] * (any(cells) or value == "mean")
        header = [
            ["model", "explainer", *names],
            ["", "", *(BETTER[self.metrics[n]] for n in names)],
        ]
        return _Table(title, header, rows, 3)

    def tables(self) -> Iterator[_Table]:
        title = f"Means over {self.count:,} images, with their 95% intervals"
        yield self._table(title, "mean", lambda line: _figure(line, "mean"))
        if self._having("difference"):
            title = (
                f"Each score minus that of {printable(self.reference)}, image by image. "
                "* marks a significant difference (5% level, corrected for multiple comparisons)"
            )
            yield self._table(title, "difference", lambda line: _figure(line, "difference"))
        if self._having("seed_deviation"):
            title = "The standard deviation of the mean from one seed to the next"
            yield self._table(title, "seed_deviation", lambda line: f"{line['seed_deviation']:.3f}")
        for title, frame, form in (
            ("Ranks, from 1 for the best", self.ranks, ".3g"),
            (
                "How far the metrics agree, as the correlation of their ranks",
                self.agreement,
                "z.2f",
            ),
        ):
            rows = [
                [*key, *("" if pd.isna(value) else format(value, form) for value in own)]
                for key, own in frame.iterrows()
            ]
            if len(rows) > len({row[0] for row in rows}):
                yield _Table(title, [[*frame.index.names, *frame.columns]], rows, 6)

    def text(self) -> str:
        tables = (table.text() for table in self.tables())
        return "\n\n".join(
            filter(None, ["\n".join(self.headlines()), *tables, "\n".join(self.notes)])
        )

    def latex(self, intervals: bool) -> str:
        names, cells = self._having("mean"), {}
        for (model, explainer), lines in self._lines.items():
            own = cells[model, explainer] = dict.fromkeys(names, "--")
            for name in (name for name in names if name in lines):
                mean, _, span = _figure(lines[name], "mean").replace("-", "$-$").partition(" ")
                own[name] = rf"\textbf{{{mean}}}" if explainer in self._best(model, name) else mean
                own[name] += "$^*$" * bool(lines[name].get("significant")) + f" {span}" * intervals
        frame = pd.DataFrame(list(cells.values()), columns=names, index=range(len(cells)))
        frame.index = pd.MultiIndex.from_tuples(
            [tuple(map(printable, key)) for key in cells], names=[None, None]
        )
        arrows = itertools.cycle([_ARROWS[self.metrics[name]] for name in names])
        # Without braces, a name that starts with a bracket would continue the line before it.
        style = frame.style.format_index("{{{}}}", escape="latex")
        style = style.format_index(lambda name: name + next(arrows), axis=1, escape="latex")
        comments = [*self.headlines(), f"Means over {self.count:,} images. The best is bold."]
        if self._having("difference"):
            comments.append(
                f"* differs from {printable(self.reference)} at 5%, after Holm's correction."
            )
        table = style.to_latex(
            column_format="ll" + "r" * len(names), hrules=True, multirow_align="naive"
        )
        return "".join(f"% {line}\n" for line in comments) + table

    def draw_scores(self, figure: Figure) -> None:
        names = self._having("mean")
        keys = [key for key, lines in self._lines.items() if None not in lines]
        order = {key: at for at, key in enumerate(self.ranks.index)}
        keys.sort(key=lambda key: order.get(key, len(order)))
        bands = [
            ([key for key in keys if key[0] == model], names[at : at + _PANELS_ACROSS])
            for model in dict.fromkeys(model for model, _ in keys)
            for at in range(0, len(names), _PANELS_ACROSS)
        ]
        across, heights = len(bands[0][1]), [0.22 * len(own) + 0.9 for own, _ in bands]
        figure.set_size_inches(max(7, 2.4 * across + 1.8), sum(heights) + 0.4)
        grid = figure.subplots(
            len(bands), across, sharey="row", squeeze=False, height_ratios=heights
        )
        for panels, (own, metrics) in zip(grid, bands, strict=True):
            for axes in panels[len(metrics) :]:
                axes.set_axis_off()
            for axes, metric in zip(panels, metrics, strict=False):
                for at, key in enumerate(own):
                    if line := self._lines[key].get(metric):
                        colour = OTHER if key in self.controls else FOR
                        axes.plot([line["low"], line["high"]], [at, at], color=colour, linewidth=1)
                        axes.plot(line["mean"], at, "o", color=colour, markersize=5)
                axes.set_title(f"{short(metric, 26)}\n{BETTER[self.metrics[metric]]}", fontsize=10)
                axes.spines[["top", "right"]].set_visible(False)
                axes.grid(alpha=0.25)
            panels[0].set_yticks(range(len(own)), [short(key[1], 30) for key in own])
            panels[0].set(ylim=(len(own) - 0.5, -0.5), ylabel=short(own[0][0], 24))
        note = f"Means over {self.count:,} images, with their 95% intervals. Controls are grey."
        figure.supxlabel(note, fontsize=9, color=canvas.FAINT)

    def page(self, figures: Sequence[Figure], descriptions: Mapping[str, str]) -> str:
        templates = jinja2.Environment(loader=jinja2.PackageLoader(__package__), autoescape=True)
        return templates.get_template("comparison.html").render(
            headlines=self.headlines(),
            tables=list(self.tables()),
            pictures=[packed(canvas.render(one, "jpg")) for one in figures],
            metrics={name: descriptions.get(name, "") for name in self._having("mean")},
            latex=self.latex(False),
            notes=self.notes,
        )


def _figure(line: dict[str, Any], value: str) -> str:
    prefix, sign = ("", "") if value == "mean" else ("difference_", "+")
    low, high = line[f"{prefix}low"], line[f"{prefix}high"]
    digits = 0 if abs(line[value]) >= 100 else 2 if abs(line[value]) >= 1 else 3
    span = "" if None in (low, high) else f" ({low:z.{digits}f} to {high:z.{digits}f})"
    star = "" if value == "mean" else "*" if line.get("significant") else " "
    return f"{line[value]:{sign}z.{digits}f}{span}{star}"
