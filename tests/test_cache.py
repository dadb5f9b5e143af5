import os

import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from toys import pixel_net, same_weights, write_shapes

import xbottleneck as xb
from xbottleneck.backbone import Backbone
from xbottleneck.data import features, inputs


@pytest.fixture
def data(tmp_path):
    return xb.load_images(write_shapes(tmp_path, 27), table="labels.csv")


@pytest.fixture
def opened(monkeypatch):
    """Every file that gets decoded."""
    files, real = [], inputs.open_image
    monkeypatch.setattr(
        inputs, "open_image", lambda path, *more: files.append(path) or real(path, *more)
    )
    return files


def extract(net, data, cache=True, **options):
    return features.extract_features(
        Backbone(net, 32, options), data, data.rows("all"), cache=cache
    )


def test_a_second_fit_reads_the_cache_and_gives_the_same_model(data, opened):
    net, models = pixel_net(), []
    for _ in range(2):
        opened.clear()
        models.append(xb.wrap_with_cem(net, data.concepts, input_size=32))
        xb.fit(models[-1], data, epochs=2)
    assert len(opened) == 1  # the check that inputs fit the backbone
    assert same_weights(*models)


def test_a_changed_file_alone_is_computed_again(data, opened):
    net, path = pixel_net(), data.paths[4]
    before, status = extract(net, data), path.stat()
    Image.new("RGB", (64, 64), "green").save(path)
    os.truncate(path, status.st_size)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    opened.clear()
    after = extract(net, data)
    assert opened == [path] and not torch.equal(before[4], after[4])
    assert_close(after, extract(net, data, cache=False))


@pytest.mark.parametrize("change", ["weights", "statistics", "preprocessing", "pooling"])
def test_a_changed_backbone_is_noticed(data, change):
    net = pixel_net()
    before, options = extract(net, data), {}
    if change == "weights":
        net.conv1[0].weight.data[0] += 0.1
    elif change == "statistics":
        net.bn1.running_mean += 0.1
    elif change == "pooling":
        net.global_pool.forward = lambda x: x.amax((2, 3)) * 2
    else:
        options = {"crop_pct": 0.5}
    after = extract(net, data, **options)
    assert not torch.equal(before, after)
    assert torch.equal(after, extract(net, data, cache=False, **options))


def test_changed_tensors_are_noticed():
    net, x = pixel_net(), torch.randn(4, 3, 32, 32)
    data = xb.load_tensors(x)
    before = extract(net, data)
    x[2] = 0
    assert (extract(net, data) != before).any(1).tolist() == [False, False, True, False]


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:2000] + bytes(400) + b[2400:]]
)
def test_a_damaged_shard_is_replaced(data, tmp_path, opened, damage):
    net = pixel_net()
    before = extract(net, data)
    (shard,) = (tmp_path / "cache").rglob("*.safetensors")
    shard.write_bytes(damage(shard.read_bytes()))
    assert torch.equal(extract(net, data), before)
    opened.clear()
    extract(net, data)
    assert not opened


def test_an_interrupted_write_keeps_the_earlier_shards(data, opened, monkeypatch, tmp_path):
    net, flushed = pixel_net(), []

    def interrupt_the_third(descriptor):
        flushed.append(descriptor)
        if len(flushed) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(features, "_SHARD_ROWS", 10)
    monkeypatch.setattr(os, "fsync", interrupt_the_third)
    with pytest.raises(KeyboardInterrupt):
        extract(net, data)
    assert not list((tmp_path / "cache").rglob("*.partial"))
    opened.clear()
    extract(net, data)
    assert opened == data.paths[20:]


def test_a_cache_that_cannot_be_written_only_warns(data, tmp_path):
    with pytest.warns(xb.XBottleneckWarning, match="cannot be cached"):
        assert len(extract(pixel_net(), data, cache=tmp_path / "labels.csv")) == 27
