"""The Python blocks of the concept and benchmark tutorials, run as they stand.

Each stand-in cell is a grey image with one coloured square. The stand-in network has hand-set
weights that detect the five colours, so its predictions and its evidence are known.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import xbottleneck as xb

DOCS = Path(__file__).parent.parent / "docs"
MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
# Each class's colour, and its concepts. Only granule_colour tells the first two apart.
CELLS = {
    "basophil": ((1, 0, 1), "purple,segmented-bilobed,big,yes"),
    "eosinophil": ((1, 0, 0), "red,segmented-bilobed,big,yes"),
    "lymphocyte": ((0, 0, 1), "nil,unsegmented-round,small,no"),
    "monocyte": ((0, 1, 0), "nil,irregular,big,no"),
    "neutrophil": ((1, 1, 0), "pink,irregular,small,yes"),
}
pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def network(name, num_classes):
    """Features as wide as the output would be taken for logits, so each colour has two."""
    features = nn.AvgPool2d(16), nn.Conv2d(3, 10, 1), nn.LeakyReLU(0.001)
    pools = nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*features, *pools, nn.Linear(10, num_classes))


def colour_detector():
    """A channel is 0.5 on its class's colour, and about 0 on grey and on the other colours."""
    net = network("resnet18", 5).requires_grad_(False)
    signs = 2 * torch.tensor([colour for colour, _ in CELLS.values()] * 2) - 1
    net[1].weight.copy_((signs * STD)[..., None, None])
    net[1].bias.copy_((signs * (MEAN - 0.5)).sum(1) - 1)
    net[-1].weight.copy_(50 * torch.eye(5).repeat(1, 2))
    net[-1].bias.zero_()
    return net


def cell(colour, top, left, random):
    pixels = random.normal(0.5, 0.02, (56, 56, 3))
    pixels[top : top + 20, left : left + 20] = colour
    return Image.fromarray((255 * pixels).astype(np.uint8))


def blocks(page, language):
    text = (DOCS / f"{page}.md").read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def follow(page):
    names = {}
    for block in blocks(page, "python"):
        exec(block, names)
    return SimpleNamespace(**names)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    """All that the tutorials name. The table has the header that the concept tutorial shows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(timm, "create_model", network)
    torch.save(colour_detector().state_dict(), "best.pt")
    random, lines = np.random.default_rng(0), blocks("concept-tutorial", "text")[0].split()[:1]
    for label, (colour, concepts) in CELLS.items():
        for at, split in enumerate(["train"] * 8 + ["val"] * 2 + ["test"] * 2):
            image = cell(colour, *random.integers(0, 37, 2), random)
            for folder in (Path("cells", label), Path("photos", split, label)):
                folder.mkdir(parents=True, exist_ok=True)
                image.save(folder / f"{at}.png")
            lines.append(f"{label}/{at}.png,{label},{split},{concepts}")
    Path("labels.csv").write_text("\n".join(lines))
    cell(CELLS["eosinophil"][0], 4, 32, random).save("cell.jpg", quality=100, subsampling=0)


def test_the_concept_tutorial():
    v = follow("concept-tutorial")
    for score in ("accuracy", "plain_accuracy", "concept_accuracy"):
        assert v.scores[score] == 1
    assert "steerability" in v.scores
    assert v.explanation["granule_colour"].value == "red"
    predicted = [v.classes[one.prediction] for one in (v.explanation, v.corrected)]
    assert predicted == ["eosinophil", "basophil"]
    restored = xb.load("cell-model", backbone=network("not from timm", 5)).explain("cell.jpg")
    assert torch.allclose(restored.logits, v.explanation.logits)
    assert "granule_colour" in Path("report.html").read_text(encoding="utf-8")

    own = colour_detector()(v.val_transform(Image.open("cell.jpg"))[None])[0]
    assert v.debate.logits.tolist() == pytest.approx(own.tolist(), abs=1e-3)
    evidence = xb.attribute(v.debater, "cell.jpg", "debate").maps[0]
    row, column = divmod(int(evidence.argmax()), 224)
    assert 0 <= row < 112 <= column  # the square is in the top right quarter
    assert Path("why.png").exists() and Path("debate.png").exists()


def test_the_benchmark_tutorial():
    v = follow("benchmark-tutorial")
    assert len(v.result.rows) == 5 and not any(row.failure for row in v.result.rows)
    *methods, control = ({n: x.mean() for n, x in row.values.items()} for row in v.result.rows)
    for method in methods:  # each finds the square, which is all that the network uses
        assert method["deletion"] < control["deletion"]
        assert method["insertion"] > control["insertion"]

    ours, theirs = (v.result.row(name).values["deletion"] for name in ("debate", "gradcam"))
    assert v.gap.low <= v.gap.mean == pytest.approx((ours - theirs).mean(), abs=1e-6)
    mosaic = {row.explainer: row.values["mosaic"].mean() for row in v.known.rows}
    assert mosaic == pytest.approx({"gradcam": 1, "random": 0.25}, abs=0.07)

    table = pd.read_csv("comparison/comparison.csv").set_index(["explainer", "metric"])
    assert table["mean"]["gradcam", "deletion"] == pytest.approx(theirs.mean(), abs=1e-4)
    assert f"{theirs.mean():.3f}" in v.result.to_latex(intervals=True)
    assert all(Path(name).read_bytes().startswith(b"%PDF") for name in ("scores.pdf", "maps.pdf"))
