"""Every Python example in the manual is run, page by page, and its results are checked.

Shapes stand in for the cells, birds, photos and scans, and a tiny network for the user's own.
"""

import copy
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import marked
import onnxruntime
import pandas as pd
import pytest
import timm
import torch
from captum.attr import InputXGradient
from PIL import Image
from tiny_siglip import write_siglip
from torchvision.transforms import Compose, Resize, ToTensor

import xbottleneck as xb
from xbottleneck.features.image_text import SIGLIP

BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
# The tutorial builds a package, so it is run with the plugins.
PAGES = {
    page.stem: blocks
    for page in sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
    if (blocks := BLOCK.findall(page.read_text(encoding="utf-8"))) and "tutorial" not in page.stem
}
COLUMNS = {"colour": "granule_colour", "shape": "nucleus_shape"}
COLUMNS |= {"large": "beak_shape", "hollow": "beak_colour"}
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def network(outputs):
    net = timm.create_model("test_resnet", num_classes=outputs, output_stride=8)
    net.pretrained_cfg["input_size"] = (3, 32, 32)
    return net


@pytest.fixture(scope="module")
def files(shapes_folder, tmp_path_factory):
    """All that the examples name. The image-text model's name is that of a folder here."""
    folder, table = tmp_path_factory.mktemp("manual"), pd.read_csv(shapes_folder / "labels.csv")
    table = table.rename(columns=COLUMNS).assign(crown_colour=table.large)
    shapes = sorted(set(table.nucleus_shape))
    table["label"] = table.nucleus_shape.map(
        dict(zip(shapes, ("dog", "tabby", "fox"), strict=True))
    )
    sources, table["image"] = table.image, table.label + "/" + table.index.astype(str) + ".png"
    for source, target in zip(sources, table.image, strict=True):
        (folder / "cells" / target).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(shapes_folder / source, folder / "cells" / target)
    for name in ("birds", "photos", "scans"):
        shutil.copytree(folder / "cells", folder / name)
    for name in ("cell", "bird", "photo", "cat", "dog"):
        Image.open(shapes_folder / sources[0]).save(folder / f"{name}.jpg")
    findings = table.assign(effusion=table.beak_shape, mass=table.beak_colour)
    findings.to_csv(folder / "labels.csv", index=False)
    table[["image", "label", "granule_colour"]].to_csv(folder / "corrections.csv", index=False)
    points = [table[["image"]].assign(place=place, x=30, y=30) for place in ("beak", "crown")]
    pd.concat(points).to_csv(folder / "points.csv", index=False)
    (folder / "words.txt").write_text(f"granule_colour = {', '.join(set(table.granule_colour))}")
    write_siglip(folder / SIGLIP)
    return folder


@pytest.fixture(scope="module")
def given(files):
    """The variables that the examples take for granted."""
    torch.manual_seed(0)
    data = xb.load_images(files / "cells", files / "labels.csv")
    net = xb.declare(network(3), classes=data.classes, check=False)
    model, debater = xb.wrap_with_cem(net, data.concepts), xb.wrap_with_debate(net, names=False)
    fuzzy = xb.wrap_with_bottleneck(net, data.concepts, "fuzzy")
    for one in (model, fuzzy, debater):
        xb.fit(one, data, epochs=10 if one is model else 1, cache=False)
    return {
        "data": data,
        "net": net,
        "model": model,
        "cem": model,
        "fuzzy": fuzzy,
        "debater": debater,
        "audit": xb.audit(net, data, names=False, cache=False),
        "representations": torch.randn(60, 2, 4),
        "concepts": torch.rand(60, 2).round(),
        "val_transform": Compose([Resize((32, 32)), ToTensor()]),
        "batch": torch.randn(2, 3, 32, 32).numpy(),
    }


def is_picture(name):
    return len(Image.open(name).convert("L").getcolors()) > 16


def check_analyses(v):
    assert v.result.per_concept and 0.3 < float(v.result) < 0.9  # the arrays are noise
    assert len(v.plane.epochs) > 1 and is_picture("near.png") and is_picture("tsne.png")


def check_audit(v):
    assert v.audit.verdict != "pass"  # an untrained model gives no evidence
    assert {one.class_name for one in v.audit["dog"]} == {"dog"} and is_picture("findings.png")


def check_comparing(v):
    ours, theirs = (v.result.row(name, "classifier") for name in ("debate", "gradcam"))
    gap = v.result.difference("debate", "gradcam", "deletion", "classifier")
    assert gap.mean == pytest.approx((ours.values["deletion"] - theirs.values["deletion"]).mean())
    assert not any(row.failure for row in v.result.rows)
    assert Path("comparison/comparison.csv").exists()


def check_concept_models(v):
    total = v.explanation.bias + sum(v.explanation.contributions.values())
    assert total == pytest.approx(v.explanation.logit, abs=1e-3) and is_picture("why.png")
    assert v.first.explanation["granule_colour"].value == "red"
    why, reason = v.explanation, v.explanation.reasons[0]
    after = v.model.explain("cell.jpg", {reason.name: reason.alternative}).logits
    fall = why.margin - float(after[why.prediction] - after[why.rival])
    assert fall == pytest.approx(reason.effect, abs=1e-3)


def check_corrections(v):
    change = v.explanation.counterfactual
    assert v.model.explain("cell.jpg", change.corrections).prediction == change.prediction
    assert change.prediction != v.explanation.prediction
    curve = v.curves.accuracy("cem", "random", "true")
    assert curve[0] == pytest.approx(xb.evaluate(v.cem, v.data, "accuracy")["accuracy"])


def check_cues(v):
    swapped = v.red_channel(torch.zeros(1, 3, 2, 2), torch.ones(1, 3, 2, 2))
    assert swapped.mean((0, 2, 3)).tolist() == [1, 0, 0] and v.corner.name == "corner"


def check_data(v):
    assert len(v.data) == len(pd.read_csv("labels.csv"))
    assert v.data.classes == ["dog", "fox", "tabby"] and Path("found.csv").exists()


def check_debates(v):
    with torch.no_grad():
        own = v.net.eval()(v.debater.backbone.preprocessing(Image.open("photo.jpg"))[None])[0]
    assert v.debate.logits.tolist() == pytest.approx(own.tolist(), abs=1e-3)
    assert len(v.debate.arguments) == 2 * v.debater.rounds and is_picture("debate.png")


def check_models(v):
    assert v.first.data.classes == ["effusion", "mass"] and v.first.data.labels.ndim == 2
    loaded, pushed = (one.predict("cell.jpg").logits for one in (v.model, v.cem))
    assert v.model is not v.cem and torch.allclose(loaded, pushed)


def check_own_loop(v):
    pairs = zip(v.model.backbone.net.parameters(), v.net.parameters(), strict=True)
    assert not all(torch.equal(*pair) for pair in pairs) and v.model.is_trained


def check_places(v):
    assert set(v.model.places) == {"beak", "crown"} and v.model.is_trained


def check_plugins(v):
    with xb.register("explainers", "mine", v.gradient_times_input):
        ours = xb.attribute(v.net, x := torch.randn(1, 3, 32, 32), "mine", target=0).values
    assert torch.allclose(ours, InputXGradient(v.net.eval()).attribute(x, 0), atol=1e-5)
    xb.testing.check_policy(v.largest_group_first)
    xb.testing.check_player(v.Loudest)


def check_repair(v):
    flips = v.repaired.changes[0]
    assert v.audit.shortcuts and flips.after < flips.before / 2
    assert v.loss.isfinite() and not torch.equal(v.swaps(v.x), v.x)


def check_report(v):
    assert "granule_colour" in Path("report.html").read_text(encoding="utf-8")
    assert v.alone.concepts.names == ["granule_colour"]


def check_saliency(v):
    assert v.result.maps.shape == (2, 32, 32) and is_picture("maps.png")
    assert v.result.completeness_error.max() < 0.05


def check_scale(v):
    own = v.model.predict(torch.from_numpy(v.batch))
    assert torch.allclose(torch.from_numpy(v.logits), own.logits, atol=1e-3)
    assert torch.allclose(torch.from_numpy(v.concepts), own.concepts, atol=1e-3)


def check_setup(v):
    result = xb.attribute(v.net, "cell.jpg", "gradcam", target="covid")
    assert result.target.tolist() == [1] and result.maps.shape == (1, 32, 32)


def check_words(v):
    assert (
        v.first.data.concepts.names == ["granule_colour"] and v.model.mimic and v.model.is_trained
    )
    assert len(pd.read_csv("concepts.csv")) == len(v.data) and Path("label.html").exists()


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_give_the_right_results(page, files, given, hub, tmp_path, request):
    names = copy.deepcopy(given) | {"xb": xb, "torch": torch, "onnxruntime": onnxruntime}
    data = names["data"]
    request.getfixturevalue("monkeypatch").chdir(shutil.copytree(files, tmp_path / "work"))
    if page == "comparing":  # each standard explainer runs on each of them
        data.splits["test"] = data.splits["test"][:3]
    elif page == "repair":
        data = marked.pictures(300, 0)
        net = marked.declared(marked.trained_net(data), check=False)
        audit = xb.audit(net, data, subject=None, names=False, effects=False, cache=False)
        names |= {"net": net, "data": data, "audit": audit}
    elif page == "report":  # its audit and debate are of the classifier
        names["model"] = xb.wrap_with_cem(names["net"], data.concepts, mimic=True)
        xb.fit(names["model"], data, epochs=1)
    elif page == "scale":
        xb.export(names["model"], "model.onnx")
    elif page == "setup":
        names["net"] = network(2)
    after, first = dict(names), None
    for block in PAGES[page]:
        exec(block, own := dict(names))
        after |= {name: value for name, value in own.items() if names.get(name) is not value}
        first = first or SimpleNamespace(**own)
    globals()[f"check_{page.replace('-', '_')}"](SimpleNamespace(**after, first=first))


def test_the_examples_were_found():
    assert {"audit", "debates", "concept-models", "saliency"} <= set(PAGES)
