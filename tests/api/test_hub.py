"""Sharing, against a folder that stands in for the Hub."""

import shutil
import warnings
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import torch

import xbottleneck as xb


class Address(str):
    repo_id = ""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Each repository is a folder. The real functions' signatures check every call."""

    def create_repo(self, repo_id, private, exist_ok):
        (tmp_path / repo_id).mkdir(parents=True, exist_ok=exist_ok)
        (tmp_path / repo_id / ("private" if private else "public")).touch()
        address = Address(f"stand-in/{repo_id}")
        address.repo_id = repo_id
        return address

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
        (api, upload_folder),
        (huggingface_hub, snapshot_download),
    ):
        real = getattr(holder, fake.__name__)
        monkeypatch.setattr(holder, fake.__name__, create_autospec(real, side_effect=fake))
    return tmp_path


def test_a_model_comes_back_as_it_went(hub, trained, shapes_data, run):
    trained.classes[0] = "<script>|x"
    assert xb.push_to_hub(trained, "lab/shapes") == "stand-in/lab/shapes"
    loaded, image = xb.load("hf-hub:lab/shapes@v1"), shapes_data.paths[0]
    assert torch.equal(loaded.predict(image).logits, trained.predict(image).logits)
    assert (hub / "lab/shapes/private").exists() and (hub / "downloads/lab/shapes/v1").exists()
    assert r"\<script\>\|x" in (hub / "lab/shapes/README.md").read_text()
    assert run("explain", "hf-hub:lab/shapes", image)[0] == 0


@pytest.mark.filterwarnings("ignore:Steerability is low")
def test_the_card_holds_the_measured_figures(hub, trained, shapes_data):
    xb.push_to_hub(trained, "lab/shapes", shapes_data, private=False)
    card = huggingface_hub.ModelCard.load(hub / "lab/shapes/README.md")
    assert card.data.library_name == "xbottleneck"
    rows = [[cell.strip() for cell in line.split("|")[1:3]] for line in card.text.splitlines()]
    for name, value in xb.evaluate(trained, shapes_data).items():
        assert [name, f"{value:.4f}"] in rows


def test_a_debates_crops_are_announced_before_anything_is_sent(hub, debater):
    with pytest.raises(xb.XBottleneckWarning, match="crops of its training images"):
        xb.push_to_hub(debater, "lab/debate")
    assert not (hub / "lab").exists()
    with warnings.catch_warnings(action="ignore"):
        xb.push_to_hub(debater, "lab/debate")
    assert "Crops of training images" in (hub / "lab/debate/README.md").read_text()


def test_a_repository_that_is_not_there(hub):
    with pytest.raises(xb.StorageError, match="Could not download hf-hub:lab/nothing"):
        xb.load("hf-hub:lab/nothing")
