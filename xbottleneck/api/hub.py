"""Sharing a saved model on the Hugging Face Hub."""

import json
import tempfile
from pathlib import Path
from typing import cast

import huggingface_hub
from torch import nn

from xbottleneck.api.evaluating import evaluate
from xbottleneck.api.hub_files import PREFIX, hub_errors
from xbottleneck.api.model_card import model_card
from xbottleneck.api.protocol import Model, require_model
from xbottleneck.api.saved_format import CONFIG
from xbottleneck.api.saving import save
from xbottleneck.base.errors import warn
from xbottleneck.data.as_data import DataLike


def push_to_hub(
    model: Model,
    repo_id: str,
    data: DataLike | None = None,
    *,
    split: str = "test",
    private: bool = True,
    token: str | None = None,
) -> str:
    """Upload a trained model with a model card, for ``xb.load("hf-hub:owner/name")``.

    A debate holds crops of its training images, and a warning says so before the upload starts.
    Returns the address of the repository.

    Args:
        repo_id: ``"owner/name"``. It is created if it does not exist.
        data: To measure the model on, for the card. It is not uploaded.
        split: The split of it to measure.
        private: Whether a new repository is private. One that exists stays as it is.
        token: By default, that of ``hf auth login`` or of the variable ``HF_TOKEN``.
    """
    require_model(model).require_trained("upload")
    repo_id = repo_id.removeprefix(PREFIX)
    evaluation = None if data is None else evaluate(cast(nn.Module, model), data, split=split)
    with tempfile.TemporaryDirectory() as scratch, hub_errors(f"upload to {repo_id}"):
        folder = save(model, Path(scratch) / "model")
        config = json.loads((folder / CONFIG).read_bytes())
        if crops := config.get("crops"):
            warn(
                f"This model holds {crops:,} crops of its training images, and whoever can read "
                f"{repo_id} can see them. If they are private, stop now, and wrap with examples=0."
            )
        hub = huggingface_hub.HfApi(token=token)
        address = hub.create_repo(repo_id, private=private, exist_ok=True)
        card = model_card(address.repo_id, config, evaluation)
        (folder / "README.md").write_text(card, "utf-8", "backslashreplace")
        hub.upload_folder(repo_id=address.repo_id, folder_path=folder)
    return str(address)
