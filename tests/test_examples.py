"""The examples, the notebook and the README's code."""

import json
import re
import shlex
import shutil
from pathlib import Path

import marked
import nbclient
import nbformat
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from tiny_siglip import write_siglip
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Resize, ToTensor
from users import train

import xbottleneck as xb
from xbottleneck.features.image_text import SIGLIP

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def briefly(code):
    """The same code with two epochs of training, which is enough to run every line."""
    return re.sub(r"(?i)(epochs ?= ?)\w+", r"\g<1>2", code)


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_examples(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(script.parent)
    exec(briefly(script.read_text(encoding="utf-8")), {"__name__": "__main__"})
    expected = {"compare_explainers": "minus that of gradcam", "debate": "rather than"}
    assert expected.get(script.stem, "Prediction:") in capsys.readouterr().out


def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    for cell in notebook.cells:
        cell.source = briefly(cell.source)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("data:image/png" in one.get("text/html", "") for one in shown) == 2
    assert (tmp_path / "report.html").exists()


def test_the_readme(run, shapes_folder, tmp_path, monkeypatch, capsys):
    """Shapes stand in for the cells and the photos, and tiny networks for the pretrained ones."""
    monkeypatch.chdir(tmp_path)
    write_siglip(tmp_path / SIGLIP)  # a folder of that name comes before the Hub
    real = timm.create_model

    def tiny(name, pretrained=False, **more):
        net = real(
            "test_resnet", **({"num_classes": 20 if pretrained else 9} | more | {"in_chans": 3})
        )
        net.pretrained_cfg["input_size"] = (3, 32, 32)
        return net

    monkeypatch.setattr(timm, "create_model", tiny)
    table = pd.read_csv(shapes_folder / "labels.csv").rename(columns={"colour": "granule_colour"})
    table.to_csv("labels.csv", index=False)
    for name in ("cell", "photo"):
        shutil.copytree(shapes_folder, f"{name}s", ignore=shutil.ignore_patterns("*.csv"))
        Image.open(shapes_folder / table.image[0]).save(f"{name}.jpg")
    images = ImageFolder("photos", Compose([Resize((32, 32)), ToTensor()]))
    torch.save(train(images, lambda: tiny("resnet18")).state_dict(), "best.pt")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    program = "".join(re.findall(r"```python\n(.*?)```", readme, re.DOTALL))
    exec(program.replace("images=20", "images=2"), {})
    printed = capsys.readouterr().out
    assert all(words in printed for words in ("Before the correction", "occlusion", "steepness"))
    assert "failed" not in printed and Path("debate.png").exists()
    commands = re.findall(
        r"^xbottleneck (.*)", "".join(re.findall("```sh(.*?)```", readme, re.S)), re.M
    )
    for command in commands:
        status, _, error = run(*shlex.split(command, comments=True))
        assert status == 0, error
    assert len(commands) == 2 and Path("report.html").exists()


def test_the_tutorial(run, tmp_path, monkeypatch):
    """Its commands as they stand, on a model that goes by a mark in the corner."""
    monkeypatch.chdir(tmp_path)
    data = marked.pictures(300, 0, lambda label, row: row % 2 if row >= 210 else label == 0)
    pixels = data.inputs.pixels
    pixels[::6, 10:] = pixels[1::6, 10:]  # half of the red ones differ from green only by the mark
    for row, label in enumerate(data.labels):
        own = Path("photos", "train" if row < 210 else "test", data.classes[label])
        own.mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(own / f"{row}.png")
    Path("transforms.py").write_text("from torchvision.transforms import ToTensor as val_transform")
    real = timm.create_model

    def tiny(name, pretrained=False, **more):
        return real("test_resnet", **({"num_classes": 3} | more | {"in_chans": 3}))

    monkeypatch.setattr(timm, "create_model", tiny)
    images = ImageFolder("photos/train", ToTensor())
    torch.save(train(images, lambda: tiny("resnet18")).state_dict(), "best.pt")
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    audit, repair, gate = map(shlex.split, re.findall(r"^xbottleneck (.*)", page, re.M))
    status, text, error = run(*audit, "--no-names", "--images", 2)
    assert status == 0 and text.startswith("Shortcut found"), error
    marks = {"format": "xbottleneck-patterns", "version": 2, "findings": [], "patterns": []}
    Path("marks.json").write_text(json.dumps(marks | {"audit": xb.load("audit/audit").identity}))
    status, _, error = run(*repair)
    assert status == 0 and Path("repaired.html").exists(), error
    status, text, error = run(*gate, "--images", 2)
    # No subject is found offline, and the repair leaves a test of these 300 images open.
    assert status == 4 and text.startswith("Cannot tell: "), text + error
    assert "the background could not be tested" in text.lower()
    assert not xb.load("gate/audit").shortcuts
