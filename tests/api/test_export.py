import json

import onnxruntime
import pytest
import timm
import torch
from torch.testing import assert_close
from toys import CLASSES, CONCEPTS, KINDS, vector_model

import xbottleneck as xb


def partial_corrections(model, x):
    """Nothing, a whole concept, one value ruled out, and a soft answer."""
    given = torch.full((len(x), len(model.concepts.slots)), torch.nan)
    given[1, :3], given[2, 1], given[3, -1] = torch.tensor([0.0, 1, 0]), 0, 0.7
    return given


def check_onnx(model, path, shape):
    session = onnxruntime.InferenceSession(path)
    x = torch.randn(5, *shape)
    given = partial_corrections(model, x)
    for rows, corrections in ((x, None), (x, given), (x[1:2], given[1:2]), (x[:1], None)):
        feed = {"input": rows} | ({} if corrections is None else {"corrections": corrections})
        logits, concepts = session.run(None, {name: one.numpy() for name, one in feed.items()})
        expected = model.predict(rows, corrections)
        assert_close(torch.tensor(logits), expected.logits, rtol=0, atol=1e-4)
        assert_close(torch.tensor(concepts), expected.concepts, rtol=0, atol=1e-4)
    return session


def test_a_cnn_by_the_command(trained, run, tmp_path):
    path = tmp_path / "model.onnx"
    assert run("export", xb.save(trained, tmp_path / "model"), path)[:2] == (0, f"{path}\n")
    about = check_onnx(trained, path, (3, 64, 64)).get_modelmeta().custom_metadata_map
    assert json.loads(about["classes"]) == trained.classes
    assert json.loads(about["slots"]) == trained.concepts.slots
    assert [concept["name"] for concept in json.loads(about["concepts"])] == trained.concepts.names
    assert b"site-packages" not in path.read_bytes()


def test_a_vit(tmp_path):
    net = timm.create_model("test_vit", img_size=32, depth=2)
    model = xb.wrap_with_cem(net, CONCEPTS, classes=CLASSES)
    with pytest.raises(xb.UsageError, match="untrained"):
        xb.export(model, tmp_path / "model.onnx")
    model.mark_trained(True)
    check_onnx(model, xb.export(model, tmp_path / "model.onnx"), (3, 32, 32))


@pytest.mark.parametrize("kind", ["boolean", "fuzzy_logit", "hybrid"])
def test_the_other_heads(kind, tmp_path):
    model = vector_model(kind)
    model.mark_trained(True)
    check_onnx(model, xb.export(model, tmp_path / "model.onnx"), (5,))


def test_without_corrections_there_is_one_input(tmp_path):
    for model in (vector_model(), xb.wrap_classifier(torch.nn.Linear(5, 4))):
        model.mark_trained(True)
        path = xb.export(model, tmp_path / "model.onnx", corrections=False)
        assert [one.name for one in onnxruntime.InferenceSession(path).get_inputs()] == ["input"]


def test_torch_export_takes_a_dynamic_batch(trained):
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(trained, (torch.randn(2, 3, 64, 64),), dynamic_shapes=shapes)
    x = torch.randn(5, 3, 64, 64)
    assert_close(program.module()(x), trained(x))


@pytest.mark.parametrize("kind", [*KINDS, "on a cnn"])
def test_torch_compile_has_no_graph_break(kind, trained):
    torch.compiler.reset()
    model = trained if kind == "on a cnn" else vector_model(kind)
    x = torch.randn(4, *model.backbone.input_shape)
    assert_close(torch.compile(model, fullgraph=True, backend="eager")(x), model(x))
    given = partial_corrections(model, x)
    corrected = torch.compile(lambda *a: model.predict(*a).logits, fullgraph=True, backend="eager")
    assert_close(corrected(x, given), model.predict(x, given).logits)
