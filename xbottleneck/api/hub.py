"""Uploading a saved model to the Hugging Face Hub, with its model card."""

import tempfile
from pathlib import Path
from typing import Any, cast

import huggingface_hub
from torch import nn

from xbottleneck.api.protocol import Method, require_model
from xbottleneck.api.running import evaluate
from xbottleneck.api.saved_format import CONFIG, HUB_PREFIX, hub_errors, read_config
from xbottleneck.api.storage import save
from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError
from xbottleneck.base.files import Output, refusal
from xbottleneck.base.text import without_paths
from xbottleneck.base.version import __version__
from xbottleneck.data.as_data import DataLike
from xbottleneck.display.markdown import MarkdownTable, tables_markdown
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

_CARD = "README.md"


def model_card(repo_id: str, config: dict[str, Any], evaluation: Evaluation | None) -> str:
    """The Markdown card for a saved model's config. ``repo_id`` is the Hub's full name for it."""
    blueprint = config["backbone"]
    about = {
        "Kind": config["model"],
        "Backbone": blueprint["architecture"] if blueprint else "The author's own; pass it to load",
        "Input": "×".join(map(str, config["input_shape"])),
        "Classes": _listed(config["classes"]),
        "Concepts": _listed([concept["name"] for concept in config.get("concepts") or ()]),
        "Crops of training images": f"{config['crops']:,}" if config.get("crops") else "",
    }
    tables = [
        MarkdownTable("The model", [["", ""], *([n, text] for n, text in about.items() if text)])
    ]
    validation = (config.get("validation") or {}).items()
    if rows := [[name, f"{value:.4f}"] for name, value in validation if isinstance(value, float)]:
        title = "On the validation split, which was used for early stopping"
        tables.append(MarkdownTable(title, [["Metric", "Value"], *rows]))
    if evaluation is not None:
        tables.append(_measured(evaluation))
        if notes := [[without_paths(note)] for note in evaluation.notes]:
            tables.append(MarkdownTable("Caveats", [["Note"], *notes]))
    return _TEMPLATE.format(
        repo_id=repo_id,
        version=__version__,
        backbone="" if blueprint else ", backbone=net",
        tables=tables_markdown(tables),
    )


def _listed(names: list[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def _measured(evaluation: Evaluation) -> MarkdownTable:
    rows = [["Metric", "Value", "95% interval", "By chance", "Meaning"]]
    for name, value in evaluation.items():
        interval, control = evaluation.intervals.get(name), evaluation.controls.get(name)
        span = "" if interval is None else f"{interval[0]:.3f} to {interval[1]:.3f}"
        chance = "" if control is None else f"{control:.4f}"
        rows.append([name, f"{value:.4f}", span, chance, evaluation.descriptions.get(name, "")])
    return MarkdownTable(evaluation.heading, rows)


def push_to_hub(
    model: Method,
    repo_id: str,
    data: DataLike | None = None,
    *,
    split: str = "test",
    private: bool = True,
    examples: int | None = 0,
    overwrite: bool = False,
    token: str | None = None,
) -> str:
    """Upload a trained model with a model card, for ``xb.load("hf-hub:owner/name")``.

    Returns the address of the repository.

    Args:
        repo_id: The repository, as ``"owner/name"``. It is created if it does not exist.
        data: The data on which to evaluate the model for its card. It is not uploaded.
        split: The split to evaluate on.
        private: Make a new repository private, and refuse to upload to a public one.
        examples: How many crops of your images to upload for each pattern of an audit or a debate.
            None uploads all of them, and a debate's donors and precedents, which are whole images.
        overwrite: Replace the repository's model even if it was edited, or is of another kind.
        token: The access token. By default it comes from ``hf auth login`` or ``HF_TOKEN``.
    """
    require_model(model).network.require_trained("upload")
    repo_id = repo_id.removeprefix(HUB_PREFIX)
    evaluation = None if data is None else evaluate(cast(nn.Module, model), data, split=split)

    def upload() -> str:
        with tempfile.TemporaryDirectory() as scratch, hub_errors(f"upload to {repo_id}"):
            hub, folder = huggingface_hub.HfApi(token=token), Path(scratch) / "model"
            address = hub.create_repo(repo_id, private=private, exist_ok=True)
            if private and not hub.repo_info(address.repo_id).private:
                raise StorageError(
                    f"{repo_id} exists and is public. Choose another name, make it private on the "
                    "Hub, or pass private=False."
                )
            # Saving over a local copy of these files applies the same rules as on disk.
            files = [] if overwrite else hub.list_repo_files(address.repo_id)
            if CONFIG not in files and any(not name.startswith(".") for name in files):
                raise refusal(repo_id, "holds files and is not a saved model")
            for name in {CONFIG, _CARD}.intersection(files):
                hub.hf_hub_download(address.repo_id, name, local_dir=folder)
            try:
                card = Output(folder / _CARD, "model card")
                save(model, folder, examples=examples)
            except StorageError as error:
                raise StorageError(str(error).replace(str(folder), repo_id)) from error
            card.write_text(model_card(address.repo_id, read_config(folder), evaluation))
            hub.upload_folder(repo_id=address.repo_id, folder_path=folder)
        return str(address)

    return parallel.from_first(upload)
