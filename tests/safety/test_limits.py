"""Input past a limit is refused at once, and odd but real input works."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from tiny_siglip import write_siglip
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.labelling.wording import read_words

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-3-bf019f4"

# Each call runs in a fork that the kernel stops at 5 s of processor time, or at 1.5 GB more.
CAPPED = """
import json, os, resource, sys
from pathlib import Path
import marked, xbottleneck as xb
load = lambda folder: xb.load(folder, backbone=marked.Net())
audit, _ = load(sys.argv[1]), (xb.load_images, xb.annotate, xb.label)
for name, call in json.loads(sys.argv[2]).items():
    if not (child := os.fork()):
        taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (taken + 1_500_000_000,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))
        try:
            eval(call)
        except Exception as error:
            is_ours = isinstance(error, xb.XBottleneckError)
            print(json.dumps([name, is_ours, str(error)]), flush=True)
        os._exit(0)
    os.waitpid(child, 0)
"""


def past_the_limits(folder):
    """For each input: the call that reads it, and what the refusal must say."""
    (folder / "images").mkdir()
    Image.new("RGB", (8, 8)).save(folder / "images" / "a.png")
    cases = {}

    def config(name, kind, edit, message):
        shutil.copytree(FIXTURES / kind, folder / name)
        file = folder / name / "config.json"
        own = json.loads(file.read_text()) | {"config_sha256": "edited"}
        file.write_text(edit if isinstance(edit, str) else json.dumps(own | edit(own)))
        cases[name] = f"load({name!r})", message

    for depth in (900, 60_000):
        nested = "[" * depth + "]" * depth
        (folder / f"{depth}.json").write_text(f'[{{"image": {nested}}}]')
        (folder / f"{depth}.csv").write_text(f"image,label,xbottleneck_schema\na.png,x,{nested}\n")
        cases[f"marks {depth}"] = f"audit.remove('{depth}.json')", "nested over the limit"
        cases[f"table {depth}"] = f"xb.load_images('images', '{depth}.json')", "nested over"
        cases[f"schema {depth}"] = f"xb.load_images('images', '{depth}.csv')", "not as it was"
        config(f"config {depth}", "audit", nested, "nested over the limit")
    config("kinds as written", "debate", lambda _: {"kinds": 1e9}, "cannot be rebuilt")
    config("more kinds", "debate", lambda _: {"kinds": 10**30}, "cannot be rebuilt")
    config("input", "audit", lambda _: {"input_shape": [3, 8000, 8000]}, "over the limit")
    config("kinds", "debate", lambda _: {"kinds": 10**9}, "values at once")
    config("channels", "debate", lambda _: {"map_shape": [10**9, 6, 6]}, "values at once")
    config("rounds", "debate", lambda _: {"rounds": 10**9}, "each image has 16")
    values = [f"value {number}" for number in range(20_000)]
    (folder / "line.txt").write_text(f"colour = {', '.join(values)}")
    (folder / "lines.txt").write_text("\n".join(f"colour = {value}" for value in values))
    (folder / "names.txt").write_text("\n".join(values))
    for name in ("line", "lines", "names"):
        cases[name] = f"xb.annotate('images', '{name}.txt')", "over the limit of 10,000"
    (folder / "huge").mkdir()
    Image.new("1", (9000, 9000)).save(folder / "huge" / "a.png")
    cases["pixels"] = "xb.load_images('huge')", "over the limit of 80,000,000"
    with (folder / "large.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    cases["bytes"] = "xb.load_images('images', 'large.csv')", "over the limit"
    return cases


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_each_is_refused_within_five_seconds_and_one_and_a_half_gigabytes(tmp_path):
    cases = past_the_limits(tmp_path)
    calls = json.dumps({name: call for name, (call, _) in cases.items()})
    given = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", CAPPED, FIXTURES / "audit", calls]
    done = subprocess.run(command, cwd=tmp_path, env=given, capture_output=True, text=True)
    found = {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}
    assert found.keys() == cases.keys(), done.stderr
    for name, (is_ours, message) in found.items():
        assert is_ours and cases[name][1] in message, (name, message)


def test_many_values_within_the_limit(tmp_path):
    (tmp_path / "w.txt").write_text("\n".join(f"colour = v{n}, V{n}" for n in range(8000)))
    assert read_words(tmp_path / "w.txt").concepts["colour"].values[::7999] == ("v0", "v7999")


def test_a_very_long_strip(tmp_path):
    pixels = np.random.default_rng(0).integers(255, size=(64, 70_000, 3), dtype=np.uint8)
    (tmp_path / "images").mkdir()
    Image.fromarray(pixels).save(tmp_path / "images" / "strip.bmp")
    Image.fromarray(pixels[::-1]).save(tmp_path / "images" / "another.bmp")
    net, data = pixel_net(), xb.load_images(tmp_path / "images")
    net.fc.bias.data[0] = 100
    audit = xb.audit(xb.declare(net, input_size=64), data, names=False, effects=False)
    assert xb.load(xb.save(audit, tmp_path / "audit")).patterns[0].examples[0].image.width == 96
    assert xb.report(audit, data, tmp_path / "a.html", split="all", baselines=[]).exists()
    assert xb.label(data, tmp_path / "b.html", places=["end"]).exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_names_in_latin_1(tmp_path):
    for number, name in enumerate((b"caf\xe9/cr\xe8me.png", b"caf\xe9/cr\xe9me.png", b"tea/a.png")):
        file = tmp_path / "images" / os.fsdecode(name)
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (32, 32), (number, 0, 0)).save(file)
    how = {"annotator": write_siglip(tmp_path / "siglip"), "out": tmp_path / "t.csv"}
    for _ in range(2):
        data = xb.annotate(tmp_path / "images", ["a dot"], **how)
    assert list(pd.read_csv(how["out"]).image) == ["café/crème.png", "café/créme.png", "tea/a.png"]
    again = xb.load_images(tmp_path / "images", how["out"])
    assert again.paths == data.paths and again.classes == data.classes == ["café", "tea"]
