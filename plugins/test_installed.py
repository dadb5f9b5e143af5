"""The plugins as users get them: installed by pip beside the wheel, and run by the command."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import xbottleneck as xb

ROOT = Path(__file__).parent.parent
BIN = Path(sys.executable).parent


def call(*command, cwd, **variables):
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True
    )
    return done.returncode, done.stdout, done.stderr


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    folder, data, rows = tmp_path_factory.mktemp("work"), xb.datasets.shapes(90), []
    (folder / "images").mkdir()
    for row in range(len(data)):
        data.inputs[row].save(folder / "images" / f"{row}.png")
        label = data.classes[data.labels[row]]
        rows.append([f"{row}.png", label, *label.split()])
    table = pd.DataFrame(rows, columns=["image", "label", "colour", "shape"])
    table.to_csv(folder / "labels.csv", index=False)
    return folder


def run(work, line):
    cache = {"XBOTTLENECK_CACHE": str(work / "cache")}
    status, text, error = call(BIN / "xbottleneck", *line.split(), "--json", cwd=work, **cache)
    assert status == 0, error
    return json.loads(text)


def test_each_is_listed_with_its_package(work):
    assert Path(xb.__file__).is_relative_to(sys.prefix), "run this by `make test-plugins`"
    found = run(work, "plugins")
    assert found["bottlenecks"]["posthoc"] == "xbottleneck-posthoc"
    assert found["bottlenecks"]["intcem"] == found["policies"]["intcem"] == "xbottleneck-intcem"
    assert found["players"]["search"] == found["metrics"]["exploitability"] == "xbottleneck-search"
    assert found["explainers"]["layercam"] == "xbottleneck-cam"
    assert found["explainers"]["rise"] == "xbottleneck-rise"
    assert found["metrics"]["quantus_sparseness"] == "xbottleneck-quantus"
    assert found["failed"] == []


def test_each_works_in_the_commands_and_its_options_are_saved(work):
    data, tiny = (
        "images --table labels.csv",
        "--backbone test_resnet --no-pretrained --input-size 64",
    )
    fitted = run(work, f"fit {data} {tiny} --epochs 3 --kind posthoc:residual=true --out model")
    model = xb.load(work / "model")
    assert (model.kind, model.head.residual) == ("posthoc", True)
    table = xb.load_images(work / "images", work / "labels.csv")
    assert xb.evaluate(model, table, "accuracy", cache=False)["accuracy"] == fitted["accuracy"]

    run(work, f"debate model {data} --pro greedy --con search:depth=2 --out debate")
    players = json.loads((work / "debate" / "config.json").read_text())["players"]
    assert players[1] == {
        "name": "search",
        "package": "xbottleneck-search",
        "options": {"depth": 2},
    }
    scores = run(work, f"evaluate debate {data} --metric exploitability:depth=2")
    assert "exploitability depth=2" in scores["intervals"]

    chosen = "--explainer rise:masks=50 --metric quantus_sparseness --metric sparsity"
    theirs, ours = run(work, f"compare model {data} --images 3 {chosen}")["records"]
    assert theirs["explainer"] == "rise masks=50"
    assert theirs["mean"] == pytest.approx(ours["mean"], abs=1e-3)

    explain = BIN / "xbottleneck", "explain", "model", "images/0.png"
    status, _, error = call(*explain, cwd=work, XBOTTLENECK_NO_PLUGINS="1")
    assert status == 1 and '"xbottleneck-posthoc"' in error and "Unset XBOTTLENECK_NO" in error


def test_the_tutorial(tmp_path):
    page = (ROOT / "docs" / "plugin-tutorial.md").read_text(encoding="utf-8")
    files = dict(re.findall(r"^`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.MULTILINE | re.DOTALL))
    assert len(files) == 3 and len(files["xbottleneck_deep.py"].splitlines()) < 40
    for name, text in re.findall(r"to `([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.DOTALL):
        files[name] += f"\n\n{text}"
    source, site = tmp_path / "source", tmp_path / "site"
    source.mkdir()
    for name, text in files.items():
        (source / name).write_text(text, encoding="utf-8")
    install = "install", "--no-deps", "--no-build-isolation", "--target", site, "."
    for command in ((BIN / "pip", *install), (BIN / "pytest",)):
        status, text, error = call(*command, cwd=source, PYTHONPATH=str(site))
        assert status == 0, text + error
    assert "4 passed" in text
