"""The library as users get it: a wheel, run from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from PIL import Image

import xbottleneck as xb
from xbottleneck.datasets.generated import shapes

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_demo_runs_offline_from_a_wheel(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    shutil.copytree(ROOT / "xbottleneck", source / "xbottleneck")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    python("-m", "build", "--wheel", "--no-isolation", source)
    python("-m", "pip", "install", "--no-deps", "--target", site, *(source / "dist").glob("*.whl"))
    assert (site / "xbottleneck" / "py.typed").exists()
    assert (site / "xbottleneck" / "display" / "templates" / "explanation.html").exists()
    assert (site / "xbottleneck" / "reporting" / "templates" / "report.html").exists()

    work.mkdir()
    place = {"cwd": work, "env": os.environ | {"PYTHONPATH": str(site), "HF_HUB_OFFLINE": "1"}}
    assert str(site) in python("-c", "import xbottleneck; print(xbottleneck.__file__)", **place)
    result = json.loads(python(site / "bin" / "xbottleneck", "demo", "--json", **place))
    first = result["audit"]["patterns"][result["audit"]["suspects"][0]]
    assert first["class_name"] == "blue circle" and first["effect"] > 5 * first["random_effect"]
    assert result["audit"]["shortcuts"][0]["class_name"] == "blue circle"
    flips, control = result["repaired"]["changes"][:2]
    before, after = (flips[when] - control[when] for when in ("before", "after"))
    assert before > 0.2 and after < before / 3 and result["repaired"]["verdict"] == "mended"
    assert result["unstamped"]["after"] > result["unstamped"]["before"] + 0.3
    audit, repaired = (xb.load(work / folder) for folder in result["files"][1:3])
    before, after = (
        xb.evaluate(one, shapes(450, seed=1), "accuracy", split="all", cache=False)["accuracy"]
        for one in (audit.network, repaired)
    )
    assert after > max(0.8, before - 0.03)
    assert "the repair worked" in (work / "xbottleneck-demo" / "repaired.html").read_text("utf-8")
    # The stamp wins a debate about another class's image, and a correction mends that.
    lured, truth = result["debate"]["claim_names"]
    assert lured == "blue circle" and result["debate"]["arguments"][0]["shortcut"] == "pattern"
    assert result["corrected"]["class_name"] == truth != result["explanation"]["class_name"]
    deletion = {row["explainer"]: row["mean"] for row in result["comparison"]["records"]}
    assert max(deletion["occlusion"], deletion["plugin"]) < deletion["random"]
    assert result["evaluation"]["agreement"] > 0.9 and result["evaluation"]["steerability"] > 0.8
    assert "Can I trust this model?" in (work / result["report"]).read_text(encoding="utf-8")
    again = xb.load_images(work / "xbottleneck-demo" / "images", "../labels.csv", verify=False)
    assert xb.evaluate(xb.load(work / result["files"][0]), again, "accuracy")["accuracy"] > 0.8
    assert Image.open(work / result["files"][-1]).width > 1000


def test_every_public_name_exists_and_is_in_the_reference():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    for name in xb.__all__:
        assert getattr(xb, name) is not None and f"`{name}" in reference, name
