import functools
import json
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.testing import assert_close
from toys import pixel_net, same_weights, write_shapes

import xbottleneck as xb
from xbottleneck.base import devices
from xbottleneck.data import inputs
from xbottleneck.features import cache as mapping
from xbottleneck.features import extraction as features
from xbottleneck.features.cache import cache_root
from xbottleneck.models import Backbone, Preprocessing
from xbottleneck.models import fused as quick
from xbottleneck.models.classifier import FrozenClassifier
from xbottleneck.models.probing import has_batch_norm
from xbottleneck.patterns.cells import CellReader
from xbottleneck.patterns.search import find_patterns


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


def test_two_processes_can_fill_one_cache_at_once(data, tmp_path, opened):
    net, context = pixel_net(), multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["xbottleneck.api.running", "torch._dynamo"])
    with ProcessPoolExecutor(2, context) as pool:
        first, second = pool.map(extract, [net] * 2, [data] * 2, [tmp_path / "shared"] * 2)
    assert torch.equal(first, second)
    assert torch.equal(extract(net, data, tmp_path / "shared"), first) and not opened


def test_mapped_features_train_as_those_in_memory(data, monkeypatch):
    net, models, real, made = pixel_net(), [], np.memmap, []
    monkeypatch.setattr(mapping.np, "memmap", lambda *a, **k: made.append(1) or real(*a, **k))
    for limit in (2**40, 0):
        monkeypatch.setattr(mapping, "_MOST_BYTES_IN_MEMORY", limit)
        models.append(xb.wrap_with_cem(net, data.concepts, input_size=32))
        xb.fit(models[-1], data, epochs=2)
        assert bool(made) == (limit == 0)
    assert same_weights(*models)


def test_controls_fitted_on_mapped_rows_score_as_those_in_memory(data, monkeypatch):
    model = xb.wrap_with_cem(pixel_net(), data.concepts, input_size=32)
    xb.fit(model, data, epochs=1)
    controls = ["plain_accuracy", "concept_ceiling"]
    in_memory = dict(xb.evaluate(model, data, controls))
    monkeypatch.setattr(mapping, "_MOST_BYTES_IN_MEMORY", 0)
    real, sizes = np.memmap, []
    monkeypatch.setattr(
        mapping.np, "memmap", lambda *a, shape: sizes.append(shape) or real(*a, shape=shape)
    )
    assert dict(xb.evaluate(model, data, controls)) == in_memory
    # The training features, and the control's shuffled copy of them: four bytes for each number.
    assert sizes.count(len(data.rows("train")) * model.backbone.width * 4) == 2


def test_the_size_is_shown_and_clearing_spares_a_users_files(data, run, tmp_path):
    extract(pixel_net(), data)
    (shard,) = (tmp_path / "cache").rglob("*.safetensors")
    size, own = shard.stat().st_size, tmp_path / "cache" / "features" / "mine" / "notes.txt"
    own.parent.mkdir()
    own.write_text("keep")
    assert json.loads(run("cache", "--json")[1])["bytes"] == size
    assert json.loads(run("cache", "--clear", "--json")[1])["freed"] == size
    assert xb.cache_size() == 0 and own.exists()


def test_swapped_features_and_exact_maps_are_counted_and_cleared(data, tmp_path):
    backbone, rows = Backbone(pixel_net(), 32), data.rows("all")
    for own_logits in (False, True):
        list(features.stream_maps(backbone, data, rows, own_logits, exact=True))
    store = features.store_for(features.Runner(backbone, data.inputs), "swaps", True)
    store.write([bytes(16)], torch.ones(1, 4))
    shards = list((tmp_path / "cache").rglob("*.safetensors"))
    size = sum(shard.stat().st_size for shard in shards)
    assert len(shards) == 3 and xb.cache_size() == size == xb.clear_cache()
    assert not any(shard.exists() for shard in shards)


def test_a_large_jpeg_is_decoded_small_and_upright_to_nearly_the_same_input(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    xb.datasets.shapes(9).inputs[0].resize((1600, 1104)).save(tmp_path / "a.jpg", exif=exif)
    assert inputs.open_image(tmp_path / "a.jpg", least_side=128).size == (138, 200)
    files, steps = inputs.ImageFiles([tmp_path / "a.jpg"]), Preprocessing((3, 64, 64))
    assert (steps(files.reduced(0, steps)) - files.batch([0], steps)).abs().mean() < 0.02


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit"])
def test_the_quick_twin_has_no_batch_norm_and_the_same_output(name):
    net = timm.create_model(name, **({"img_size": 64} if "vit" in name else {}))
    for part in (part for part in net.modules() if isinstance(part, torch.nn.BatchNorm2d)):
        torch.nn.init.uniform_(part.weight, 0.5, 1.5)
    torch.optim.swa_utils.update_bn([torch.randn(8, 3, 64, 64)], net)
    backbone, x = Backbone(net, 64), torch.randn(3, 3, 64, 64)
    twin = quick.FusedCopy(backbone, Backbone.__call__, x.shape[1:], 1)
    assert not has_batch_norm(twin.backbone) and has_batch_norm(backbone) == ("vit" not in name)
    assert_close(twin(x), backbone(x), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("hardware", "precision", "rounds"),
    [(True, "auto", True), (False, "auto", False), (True, "full", False)],
)
def test_bfloat16_needs_the_hardware_and_has_a_cache_of_its_own(
    hardware, precision, rounds, data, monkeypatch
):
    net = timm.create_model("test_vit", img_size=32, depth=1)
    exact = extract(net, data)
    monkeypatch.setattr(devices, "_LARGE_JOB", 0)
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: hardware)
    monkeypatch.setenv("XBOTTLENECK_PRECISION", precision)
    error = float((extract(net, data) - exact).norm() / exact.norm())
    assert 1e-6 < error < 0.05 if rounds else error < 1e-6


@pytest.mark.parametrize("count", [0, 10**12])
def test_reported_decisions_are_the_models_own(count, tmp_path, monkeypatch):
    """In a large job, and in a small one whose JPEGs could be decoded at a reduced size."""
    for row in range(24):
        (folder := tmp_path / "photos" / "ab"[row % 2]).mkdir(parents=True, exist_ok=True)
        pixels = torch.randint(256, (160, 160, 3), dtype=torch.uint8)
        Image.fromarray(pixels.numpy()).save(folder / f"{row}.jpg")
    monkeypatch.setattr(devices, "_LARGE_JOB", count)
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(quick, "_MOST_OF_SPREAD", 1)
    monkeypatch.setenv("XBOTTLENECK_PRECISION", "auto")
    data = xb.load_images(tmp_path / "photos")
    model = xb.wrap_classifier(timm.create_model("test_vit", img_size=32, depth=1), input_size=32)
    xb.fit(model, data, epochs=1, progress=False)
    for split in ("train", "test"):
        rows = data.rows(split)
        own = model.embed(data.inputs.batch(rows.tolist(), model.backbone.preprocessing))
        trial = model.trial_type.of(model, data, rows, 0, True, False)
        assert_close(trial.features, own, rtol=1e-4, atol=1e-5)
        assert (model.extract(data, rows, True, False) - own).abs().max() > 1e-4


@pytest.mark.parametrize("chosen", [[0], [0, 1, 2]])
def test_an_audits_decisions_are_the_models_own(chosen, planted, monkeypatch):
    monkeypatch.setattr(devices, "_LARGE_JOB", 0)
    monkeypatch.setattr(devices, "has_bfloat16", lambda device: True)
    monkeypatch.setattr(quick, "_MOST_OF_SPREAD", 1)
    monkeypatch.setenv("XBOTTLENECK_PRECISION", "auto")
    net = timm.create_model("test_vit", img_size=32, depth=1, num_classes=3)
    classifier = FrozenClassifier.copying(xb.declare(net, input_size=32, check=False), None)
    reader, rows = CellReader(classifier, planted.inputs, 1), torch.arange(12)
    found = find_patterns(reader, rows, planted.labels, planted.classes, chosen, 2, 0, False)
    assert reader.uses_bfloat16
    assert_close(found.scores[rows], net.eval()(reader.load(rows)), rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="lanes need OpenMP")
def test_lanes_keep_the_order_and_give_the_threads_back(data, monkeypatch, request):
    net, run, teams = timm.create_model("test_resnet"), quick.FusedCopy.__call__, set()
    exact = extract(net, data, cache=False)

    def noting(*given):
        teams.add(torch.get_num_threads())
        return run(*given)

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    monkeypatch.setenv("XBOTTLENECK_PRECISION", "full")
    monkeypatch.setattr(devices, "_LARGE_JOB", 0)
    monkeypatch.setitem(devices._IMAGES_IN_A_BATCH, "cpu", (0, 0))
    monkeypatch.setattr(quick.FusedCopy, "__call__", noting)
    assert_close(extract(net, data, cache=False), exact, rtol=1e-4, atol=1e-5)
    assert teams == {3, 1}  # the probe, and then the lanes
    data.paths[9].write_bytes(b"no longer an image")
    with pytest.raises(xb.DataError, match=data.paths[9].name):
        extract(net, data, cache=False)
    with ThreadPoolExecutor(1) as pool:
        assert torch.get_num_threads() == pool.submit(torch.get_num_threads).result() == 3


def test_the_least_recently_used_features_go_first(shapes_data, monkeypatch):
    models = [xb.wrap_classifier(pixel_net(), input_size=32) for _ in range(3)]

    def use(model):
        model.extract(shapes_data, shapes_data.rows("test"), True, False)
        return set(cache_root(True).glob("features/*/*.safetensors"))

    first = use(models[0])
    second = use(models[1]) - first
    use(models[0])
    monkeypatch.setenv("XBOTTLENECK_CACHE_GB", f"{1.2 * xb.cache_size() / 1e9:.9f}")
    kept = use(models[2])
    assert first < kept and len(kept) == 2 and not second & kept
