"""A folder that stands in for the Hugging Face Hub."""

import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest


class Address(str):
    repo_id = ""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each repository is a folder. The real functions' signatures check every call."""

    def create_repo(self, repo_id, private, exist_ok):
        if not (exist_ok and (tmp_path / repo_id).exists()):
            (tmp_path / repo_id).mkdir(parents=True)
            (tmp_path / repo_id / (".private" if private else ".public")).touch()
        address = Address(f"stand-in/{repo_id}")
        address.repo_id = repo_id
        return address

    def repo_info(self, repo_id):
        return SimpleNamespace(private=(tmp_path / repo_id / ".private").exists())

    def list_repo_files(self, repo_id):
        return [file.name for file in (tmp_path / repo_id).iterdir()]

    def hf_hub_download(self, repo_id, filename, local_dir):
        local_dir.mkdir(exist_ok=True)
        return shutil.copy(tmp_path / repo_id / filename, local_dir)

    def upload_folder(self, repo_id, folder_path):
        shutil.copytree(folder_path, tmp_path / repo_id, dirs_exist_ok=True)

    def snapshot_download(repo_id, revision, allow_patterns):
        target = tmp_path / "downloads" / repo_id / (revision or "main")
        target.mkdir(parents=True, exist_ok=True)
        for name in allow_patterns:
            shutil.copy(tmp_path / repo_id / name, target)
        return str(target)

    api = huggingface_hub.HfApi
    for holder, fake in (
        (api, create_repo),
        (api, repo_info),
        (api, list_repo_files),
        (api, hf_hub_download),
        (api, upload_folder),
        (huggingface_hub, snapshot_download),
    ):
        real = getattr(holder, fake.__name__)
        monkeypatch.setattr(holder, fake.__name__, create_autospec(real, side_effect=fake))
    return tmp_path
