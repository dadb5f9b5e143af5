"""The examples, the notebook and the README's code."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torchvision.datasets import ImageFolder
from torchvision.transforms import Compose, Resize, ToTensor
from users import train

ROOT = Path(__file__).parent.parent
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_examples(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(script, run_name="__main__")
    expected = {"compare_explainers": "Less gradcam", "debate": "rather than"}
    assert expected.get(script.stem, "Prediction:") in capsys.readouterr().out


def test_the_notebook(tmp_path):
    notebook = nbformat.read(ROOT / "examples" / "tour.ipynb", 4)
    nbclient.execute(notebook, cwd=tmp_path)
    shown = [
        output.get("data", {}) for cell in notebook.cells for output in cell.get("outputs", [])
    ]
    assert sum("data:image/png" in one.get("text/html", "") for one in shown) == 2
    assert (tmp_path / "report.html").exists()


def test_the_readme(run, shapes_folder, tmp_path, monkeypatch, capsys):
    """Shapes stand in for the cells and the photos, and a tiny network for the pretrained one."""
    monkeypatch.chdir(tmp_path)
    real = timm.create_model

    def tiny(name, pretrained=False, **more):
        net = real("test_resnet", **({"num_classes": 9} | more | {"in_chans": 3}))
        net.pretrained_cfg["input_size"] = (3, 64, 64)
        return net

    monkeypatch.setattr(timm, "create_model", tiny)
    table = pd.read_csv(shapes_folder / "labels.csv").rename(columns={"colour": "granule_colour"})
    table.to_csv("labels.csv", index=False)
    for name in ("cell", "photo"):
        shutil.copytree(shapes_folder, f"{name}s", ignore=shutil.ignore_patterns("*.csv"))
        Image.open(shapes_folder / table.image[0]).save(f"{name}.jpg")
    images = ImageFolder("photos", Compose([Resize((64, 64)), ToTensor()]))
    torch.save(train(images, lambda: tiny("resnet18")).state_dict(), "best.pt")
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    (program,) = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    exec(program, {})
    assert "Before the correction" in capsys.readouterr().out
    commands = re.findall(
        r"^xbottleneck (.*)", "".join(re.findall("```sh(.*?)```", readme, re.S)), re.M
    )
    for command in commands:
        status, _, error = run(*shlex.split(command, comments=True))
        assert status == 0, error
    assert len(commands) >= 5 and Path("report.html").exists()
