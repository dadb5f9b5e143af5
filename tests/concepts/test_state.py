"""What travels with a model's weights: its names, and how it reads files."""

import copy
import io
import json

import homemade
import onnxruntime
import pytest
import safetensors.torch
import timm
import torch
from looping import TRANSFORM, looped, run, tensors
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torchvision import transforms
from toys import CLASSES, CONCEPTS, pixel_net, vector_data, vector_model, vectors

import xbottleneck as xb

ASKS = "trained on tensors.*preprocessing=transform"


def check_files(model, original, data):
    """The independent answer is that of the model that was trained, on the user's own tensors."""
    expected = copy.deepcopy(original).eval()(tensors(data)[0][:4])
    assert_close(model.predict(data.paths[:4]).logits, expected)


def fresh(data, **options):
    return xb.wrap_with_cem(pixel_net(), data.concepts, **options)


def through_safetensors(model):
    return safetensors.torch.load(safetensors.torch.save(model.state_dict()))


class Photos(torch.utils.data.Dataset):
    def __init__(self, data, transform):
        self.data, self.transform = data, transform

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        image = Image.open(self.data.paths[row]).convert("RGB")
        return self.transform(image), self.data.labels[row], self.data.concept_values[row]


@pytest.mark.parametrize("transform", [TRANSFORM, lambda image: TRANSFORM(image)])
def test_a_declared_transform_travels_everywhere(shapes_data, tmp_path, transform):
    model = looped(pixel_net(), shapes_data, preprocessing=transform, finetune=True)
    again, declared = fresh(shapes_data), fresh(shapes_data, preprocessing=TRANSFORM)
    for one in (again, declared):
        one.load_state_dict(through_safetensors(model))
    for one in (model, again, declared, xb.load(xb.save(model, tmp_path / "model"))):
        check_files(one, model, shapes_data)
        assert one.classes == shapes_data.classes


@pytest.mark.parametrize("options", [{}, {"input_size": 32}, {"preprocessing": {"crop_pct": 1.0}}])
def test_after_a_loop_on_unknown_tensors_files_are_refused(shapes_data, tmp_path, options):
    model, again = looped(pixel_net(), shapes_data, **options), fresh(shapes_data)
    again.load_state_dict(model.state_dict())
    folder, file = xb.save(model, tmp_path / "model"), shapes_data.paths[0]
    for one in (model, again, xb.load(folder)):
        for call in (
            one.predict,
            one.explain,
            lambda file, one=one: xb.attribute(one, file, "gradcam"),
        ):
            with pytest.raises(xb.UsageError, match=ASKS):
                call(file)
        with pytest.raises(xb.UsageError, match=ASKS):
            xb.evaluate(one, shapes_data)
        assert "as in the tensors" in str(one.setup)
    told = fresh(shapes_data, preprocessing=TRANSFORM)
    told.load_state_dict(model.state_dict())
    plain = {"mean": 0.3, "std": 0.6, "crop_mode": "squash", "interpolation": "bilinear"}
    xb.declare(again, preprocessing=plain | {"crop_pct": 1.0})
    loaded = xb.load(folder, preprocessing=TRANSFORM)
    for one in (told, again, loaded, xb.declare(model, preprocessing=TRANSFORM)):
        check_files(one, model, shapes_data)


def test_timms_config_for_another_size_does_not_pass_for_the_trainings(shapes_data):
    config = timm.data.resolve_model_data_config(pixel_net())
    model, told = looped(pixel_net(), shapes_data), fresh(shapes_data, preprocessing=config)
    told.load_state_dict(model.state_dict())
    with pytest.raises(xb.UsageError, match="trained on tensors of 3×32×32, but"):
        xb.declare(model, preprocessing=config)
    for one in (model, told, looped(pixel_net(), shapes_data, preprocessing=config)):
        with pytest.raises(xb.UsageError, match=ASKS):
            one.predict(shapes_data.paths[0])


def test_onnx_takes_the_tensors_of_the_loop(shapes_data, tmp_path):
    model, x = looped(pixel_net(), shapes_data, finetune=True), tensors(shapes_data)[0][:4]
    session = onnxruntime.InferenceSession(xb.export(model, tmp_path / "model.onnx"))
    (logits,) = session.run(["logits"], {"input": x.numpy()})
    assert_close(torch.from_numpy(logits), model.eval()(x), atol=1e-4, rtol=0)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"]) is None


def test_a_pass_that_trains_nothing_leaves_files_readable(trained, shapes_data):
    again = fresh(shapes_data)
    again.load_state_dict(trained.state_dict())
    again(torch.randn(2, 3, 32, 32))
    assert (
        again.explain(shapes_data.paths[0]).to_dict()
        == trained.explain(shapes_data.paths[0]).to_dict()
    )
    assert torch.equal(again.trained_on, trained.trained_on) and len(again.trained_on)


def test_fit_takes_a_data_sets_transform_and_claims_none_without_one(shapes_data):
    models = [fresh(shapes_data), fresh(shapes_data)]
    sets = Photos(shapes_data, TRANSFORM), torch.utils.data.TensorDataset(*tensors(shapes_data))
    for model, rows in zip(models, sets, strict=True):
        names = {"concepts": shapes_data.concepts, "classes": shapes_data.classes}
        xb.fit(model, xb.as_data(rows, **names, progress=False), epochs=1, progress=False)
    check_files(models[0], models[0], shapes_data)
    assert "found" not in str(models[1].setup)
    with pytest.raises(xb.UsageError, match=ASKS):
        models[1].explain(shapes_data.paths[0])


def test_a_debate_takes_a_data_sets_transform_too(shapes_data):
    net = xb.declare(homemade.cnn(), check=False, classes=shapes_data.classes)
    debaters = [xb.wrap_with_debate(net, subject=False) for _ in range(2)]
    sets = Photos(shapes_data, TRANSFORM), torch.utils.data.TensorDataset(*tensors(shapes_data))
    for debater, rows in zip(debaters, sets, strict=True):
        xb.fit(debater, xb.as_data(rows, classes=shapes_data.classes), progress=False)
    expected = net.eval()(tensors(shapes_data)[0][:1])
    assert_close(debaters[0].predict(shapes_data.paths[0]).logits, expected)
    with pytest.raises(xb.UsageError, match=ASKS):
        debaters[1].predict(shapes_data.paths[0])


def test_a_transform_that_is_code_is_asked_for_again(shapes_data):
    def inverted(image):
        return -TRANSFORM(image)

    state = looped(pixel_net(), shapes_data, preprocessing=inverted).state_dict()
    bare, same = fresh(shapes_data), fresh(shapes_data, preprocessing=inverted)
    for one in (bare, same):
        one.load_state_dict(state)
    same.predict(shapes_data.paths[0])
    with pytest.raises(xb.UsageError, match="your own transform"):
        bare.predict(shapes_data.paths[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"concepts": dict(reversed(CONCEPTS.items()))}, 'concepts "colour=red".*has "idle"'),
        ({"concepts": CONCEPTS | {"colour": ["red", "blue", "green"]}}, '…, "colour=green"'),
        ({"classes": CLASSES[::-1]}, 'classes "plain red".*has "spotted blue"'),
        ({"kind": "boolean"}, 'head "fuzzy", but this model has "boolean"'),
        ({"preprocessing": {"mean": 0.5}}, "reads images in another way"),
        ({"preprocessing": transforms.ToTensor()}, "reads images in another way"),
    ],
)
def test_a_state_dict_of_another_model_is_refused_before_anything_changes(options, message):
    usual = {"concepts": CONCEPTS, "classes": CLASSES, "kind": "fuzzy", "preprocessing": TRANSFORM}
    saved, model = (xb.wrap_with_bottleneck(pixel_net(), **usual | more) for more in ({}, options))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(xb.StorageError, match=message):
        model.load_state_dict(saved.state_dict())
    assert_close(model.state_dict(), before)


def test_a_wrapper_with_no_names_takes_them_and_its_optimiser_still_trains_it():
    saved, x = vector_model(), vectors(4)[0]
    xb.fit(saved, vector_data(), epochs=1, progress=False)
    model = xb.wrap_with_cem(nn.Identity(), 5)
    model(x)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.load_state_dict(saved.state_dict())
    assert (
        model.explain(x[0], {"colour": "red"}).to_dict()
        == saved.explain(x[0], {"colour": "red"}).to_dict()
    )
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())


def test_an_untrained_state_stays_untrained_and_a_backbone_loads_alone(trained, shapes_data):
    model = fresh(shapes_data)
    model.load_state_dict(fresh(shapes_data).state_dict())
    other = xb.wrap_with_cem(pixel_net(), ["other"])
    body = {n: one for n, one in trained.state_dict().items() if not n.startswith("head.")}
    other.load_state_dict(body, strict=False)
    assert not (model.is_trained or other.is_trained) and other.concepts.names == ["other"]
    assert torch.equal(other.backbone.net.bn1.weight, trained.backbone.net.bn1.weight)


def test_an_average_of_checkpoints_loads(shapes_data):
    states = [looped(pixel_net(), shapes_data, preprocessing=TRANSFORM).state_dict() for _ in "abc"]
    model = fresh(shapes_data)
    model.load_state_dict({name: sum(one[name] for one in states) / 3 for name in states[0]})
    check_files(model, model, shapes_data)
    with pytest.raises(xb.StorageError, match="_extra_state.*damaged"):
        model.load_state_dict(states[0] | {"_extra_state": states[0]["_extra_state"] + 1})


class Holder(nn.Module):
    def __init__(self, data):
        super().__init__()
        self.model = fresh(data, classes=data.classes, finetune=True)
        self.loss = xb.ConceptLoss(self.model)


def test_each_weight_is_stored_once_and_never_left_out(shapes_data):
    holder = Holder(shapes_data)
    weights = {weight.data_ptr() for weight in holder.parameters()}
    for module in (holder, holder.loss):
        stored = [one.data_ptr() for one in module.state_dict().values()]
        assert sorted(one for one in stored if one in weights) == sorted(weights)
    Holder(shapes_data).load_state_dict(through_safetensors(holder))


@pytest.mark.parametrize("names", [[""], ["model", "loss"]], ids=["together", "apart"])
def test_a_resumed_run_equals_an_unbroken_one(shapes_data, names):
    def start():
        holder = Holder(shapes_data)
        optimizer = torch.optim.AdamW(holder.parameters(), 0.01)
        return holder.loss, optimizer, [*map(holder.get_submodule, names), optimizer]

    batch, (loss, optimizer, parts) = tensors(shapes_data), start()
    run(loss, batch, 4, optimizer)
    torch.save([[one.state_dict() for one in parts], torch.get_rng_state()], file := io.BytesIO())
    unbroken = run(loss, batch, 5, optimizer, start=4)

    (states, random_state), (again, optimizer, parts) = (
        torch.load(io.BytesIO(file.getvalue())),
        start(),
    )
    for part, state in zip(parts, states, strict=True):
        part.load_state_dict(state)
    torch.set_rng_state(random_state)
    assert run(again, batch, 5, optimizer, start=4) == unbroken
    assert_close(again.state_dict(), loss.state_dict(), atol=0, rtol=0)
