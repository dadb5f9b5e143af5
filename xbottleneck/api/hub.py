"""Sharing a saved model on the Hugging Face Hub."""

import tempfile
from pathlib import Path
from typing import cast

import huggingface_hub
from torch import nn

from xbottleneck.api.evaluating import evaluate
from xbottleneck.api.hub_files import PREFIX, hub_errors
from xbottleneck.api.model_card import model_card
from xbottleneck.api.protocol import Method, require_model
from xbottleneck.api.saved_format import CONFIG, read_config
from xbottleneck.api.saving import save
from xbottleneck.base import parallel
from xbottleneck.base.errors import StorageError
from xbottleneck.base.outputs import Output, refusal
from xbottleneck.data.as_data import DataLike

_CARD = "README.md"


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
        repo_id: ``"owner/name"``. It is created if it does not exist.
        data: To measure the model on, for the card. It is not uploaded.
        split: The split of it to measure.
        private: Make a new repository private, and refuse a public one.
        examples: How many crops of your images to upload for each pattern of an audit or a debate.
            None is all that it has.
        overwrite: Replace whatever is there, and not only an unedited upload of this kind.
        token: By default, that of ``hf auth login`` or of the variable ``HF_TOKEN``.
    """
    require_model(model).network.require_trained("upload")
    repo_id = repo_id.removeprefix(PREFIX)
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
            # What may be replaced there is judged as it is on disk, from a copy.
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
