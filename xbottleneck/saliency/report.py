"""The saliency section of a report."""

import warnings
from typing import Any

from torch import nn

from xbottleneck.base.errors import MapWarning, UsageError
from xbottleneck.base.registry import Choice
from xbottleneck.base.text import percent, quote
from xbottleneck.evaluation.section import ReportRequest, Section, map_uri
from xbottleneck.saliency.attribution import attribute, make_explainer
from xbottleneck.saliency.comparing import compare
from xbottleneck.saliency.results import Maps, visible

_MOST_MEASURED = 20
_CONTROL = Choice("random", {})


class MapSection(Section):
    package = __package__

    def __init__(self, request: ReportRequest, model: nn.Module, choices: list[Choice]) -> None:
        super().__init__(request)
        self._model, self._choices = model, choices
        measured = choices + [_CONTROL] * (_CONTROL not in choices)
        comparison = compare(
            model,
            request.data,
            measured,
            ["deletion", "insertion"],
            images=_MOST_MEASURED,
            split=request.split,
            seed=request.seed,
            reference=_CONTROL.label,
            progress=request.progress,
        )
        self._titles, rows = {one.label: _title(one) for one in measured}, []
        winners = {
            line["explainer"]
            for line in comparison.records()
            if line.get("significant") and line["metric"] == "deletion" and line["difference"] < 0
        }
        for row in comparison.rows:
            if row.failure:
                raise UsageError(f"{quote(row.explainer)} cannot be shown: {row.failure}")
            self.warnings += [f"{row.explainer}: {note}" for note in row.notes]
            means = [percent(row.summary(metric)) for metric in comparison.metrics]
            verdict = "Yes" if row.explainer in winners else "Not clearly"
            is_control = row.explainer == _CONTROL.label
            rows.append((self._titles[row.explainer], *means, "" if is_control else verdict))
        self.overview = {"map_rows": rows, "map_count": len(comparison.images)}

    def cases(self, rows: list[int], items: list[Any]) -> list[dict[str, Any]]:
        cases: list[dict[str, Any]] = [{"baselines": []} for _ in items]
        for choice in self._choices:
            name, options = choice
            with warnings.catch_warnings(action="ignore", category=MapWarning):  # shown by each map
                result = attribute(self._model, items, name, seed=self.request.seed, **options)
            misses = Maps(
                result.maps, None, result.completeness_error, result.standard_error
            ).misses
            for at, heat in enumerate(result.maps.cpu()):
                cases[at]["baselines"].append(
                    {
                        "name": self._titles[choice.label],
                        "map": map_uri(visible(heat.numpy())),
                        "isBlank": not bool((heat > 0).any()),
                        "error": misses[at],
                    }
                )
        return cases


def _title(choice: Choice) -> str:
    """The label, with the explainer's own ``title`` in place of its name."""
    options = {name: value for name, value in choice.options.items() if name != "baseline"}
    title = getattr(make_explainer(Choice(choice.name, options))[0], "title", choice.name)
    return title + choice.label.removeprefix(choice.name)
