"""The page that describes a model on the Hub."""

from typing import Any

from xbottleneck.base.names import without_paths
from xbottleneck.base.version import __version__
from xbottleneck.display.markdown import Table, tables_markdown
from xbottleneck.evaluation.results import Evaluation

_MOST_NAMES = 30
_TEMPLATE = """\
---
library_name: xbottleneck
pipeline_tag: image-classification
tags: [xbottleneck, explainability]
---

# {repo_id}

An image classifier that explains itself, made with xbottleneck {version}.

```python
import xbottleneck as xb

model = xb.load("hf-hub:{repo_id}"{backbone})
```

{tables}
"""


def model_card(repo_id: str, config: dict[str, Any], evaluation: Evaluation | None) -> str:
    """From a saved model's config. ``repo_id`` is as the Hub gave it back."""
    blueprint = config["backbone"]
    about = {
        "Kind": config["model"],
        "Backbone": blueprint["architecture"] if blueprint else "The author's own; pass it to load",
        "Input": "×".join(map(str, config["input_shape"])),
        "Classes": _listed(config["classes"]),
        "Concepts": _listed([concept["name"] for concept in config.get("concepts") or ()]),
        "Crops of training images": f"{config['crops']:,}" if config.get("crops") else "",
    }
    tables = [Table("The model", [["", ""], *([n, text] for n, text in about.items() if text)])]
    validation = (config.get("validation") or {}).items()
    if rows := [[name, f"{value:.4f}"] for name, value in validation if isinstance(value, float)]:
        title = "On the validation split, which chose when training stopped"
        tables.append(Table(title, [["Metric", "Value"], *rows]))
    if evaluation is not None:
        tables.append(_measured(evaluation))
        if evaluation.notes:
            tables.append(
                Table(
                    "Before you trust these",
                    [["Note"], *([without_paths(n)] for n in evaluation.notes)],
                )
            )
    return _TEMPLATE.format(
        repo_id=repo_id,
        version=__version__,
        backbone="" if blueprint else ", backbone=net",
        tables=tables_markdown(tables),
    )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _measured(evaluation: Evaluation) -> Table:
    rows = [["Metric", "Value", "95% interval", "By chance", "Meaning"]]
    for name, value in evaluation.items():
        interval, control = evaluation.intervals.get(name), evaluation.controls.get(name)
        rows.append(
            [
                name,
                f"{value:.4f}",
                "" if interval is None else f"{interval[0]:.3f} to {interval[1]:.3f}",
                "" if control is None else f"{control:.4f}",
                evaluation.descriptions.get(name, ""),
            ]
        )
    return Table(evaluation.heading, rows)
