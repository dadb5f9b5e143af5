"""Every Python example in the manual is run, page by page, so the names that it shows keep working.

Shapes stand in for the cells, birds, photos and scans, and a tiny network for the user's own.
"""

import copy
import re
import shutil
from pathlib import Path

import onnxruntime
import pandas as pd
import pytest
import timm
import torch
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


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run(page, files, given, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work"))
    names = copy.deepcopy(given) | {"xb": xb, "torch": torch, "onnxruntime": onnxruntime}
    data = names["data"]
    if page == "comparing":  # every explainer runs on each of them
        data.splits["test"] = data.splits["test"][:3]
    elif page == "report":  # its audit and debate are of the classifier
        names["model"] = xb.wrap_with_cem(names["net"], data.concepts, mimic=True)
        xb.fit(names["model"], data, epochs=1)
    elif page == "scale":
        xb.export(names["model"], "model.onnx")
    elif page == "setup":
        names["net"] = network(2)
    for block in PAGES[page]:
        exec(block, dict(names))


def test_the_examples_were_found():
    assert {"audit", "debates", "concept-models", "saliency"} <= set(PAGES)
