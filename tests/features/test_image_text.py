import sys

import pytest
import torch
from PIL import Image
from tiny_siglip import write_siglip

import xbottleneck as xb
from xbottleneck.base import devices
from xbottleneck.features.image_text import Embedder, image_text_model

transformers = pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_siglip(tmp_path_factory.mktemp("siglip"))


def test_it_gives_the_embeddings_of_transformers_own_forward(folder, monkeypatch):
    monkeypatch.setenv("XBOTTLENECK_PRECISION", "full")
    images = [Image.new("RGB", (40 + n, 30), (12 * n, 0, 250 - 12 * n)) for n in range(20)]
    texts = ["a red dot", "a ruler", "a blue dot " * 30]
    processor = transformers.AutoProcessor.from_pretrained(folder)
    padding = {"padding": "max_length", "max_length": 8, "truncation": True}
    given = processor(text=texts, images=images, return_tensors="pt", **padding)
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(folder)(**given)
    ours = image_text_model(folder)
    torch.testing.assert_close(ours.embed_images(images), theirs.image_embeds)
    torch.testing.assert_close(ours.embed_texts(texts), theirs.text_embeds)
    torch.testing.assert_close(ours.embed_texts(texts[1:2]), theirs.text_embeds[1:2])
    assert ours.embed_images([Image.new("L", (3, 3))]).shape == (1, 16)
    assert len(Embedder(ours, devices.CPU, False, False).texts([])) == 0
    assert image_text_model(ours) is ours


def test_a_wrong_model_is_refused_with_its_cause(tmp_path, monkeypatch):
    with pytest.raises(xb.UsageError, match="could not be loaded"):
        image_text_model(tmp_path)
    with pytest.raises(xb.UsageError, match="embed_images and embed_texts; got int"):
        image_text_model(3)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(xb.UsageError, match=r"xbottleneck\[text\]"):
        image_text_model(tmp_path)


def test_full_precision_does_not_reuse_rounded_embeddings(folder, monkeypatch):
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    texts = ["a red dot", "a ruler"]
    rounded = Embedder(folder, devices.CPU, True, False).texts(texts)
    monkeypatch.setenv("XBOTTLENECK_PRECISION", "full")
    exact = image_text_model(folder).embed_texts(texts)
    assert Embedder(folder, devices.CPU, True, False).texts(texts).equal(exact)
    assert not rounded.equal(exact)
