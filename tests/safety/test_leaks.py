"""Nothing private leaves in what is written. A warning must not be what passes these."""

import json
import re
import shutil
from pathlib import Path

import marked
import pandas as pd
import pytest
import timm
import torch
from private import COMMANDS, MARKER, contents, leaks, pictures_in

import xbottleneck as xb

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")


def test_the_search_finds_the_marker_in_every_image(work):
    assert all(map(leaks, contents(work.folder / "images").values()))


@pytest.mark.parametrize("name", [*COMMANDS, "model-logs"])
def test_no_output_has_the_marker_or_an_absolute_path(work, name):
    written = contents(work.outputs.get(name, work.folder / "out" / name))
    assert written
    for file, content in written.items():
        assert not leaks(content), file
        for folder in (work.folder.parent, Path(xb.__file__).parent, Path(torch.__file__).parent):
            assert str(folder).encode() not in content, file


def test_the_table_of_duplicates_has_no_absolute_path(work, run, tmp_path):
    images = shutil.copytree(work.folder / "images", tmp_path / MARKER)
    file = min((images / "circle").glob("*.png"))
    shutil.copy(file, images / "square" / "copy.png")
    assert run("inspect", images, "--csv", tmp_path / "found.csv")[0] == 0
    paths = set(pd.read_csv(tmp_path / "found.csv")["path"])
    assert {f"circle/{file.name}", "square/copy.png"} <= paths
    assert not leaks((tmp_path / "found.csv").read_bytes())


def test_a_stray_file_is_counted_and_not_named(work):
    for file in ("audit/config.json", "report.html"):
        text = (work.outputs["audit"] / file).read_text()
        assert "1 .heic files cannot be read" in text and "stray" not in text


def test_a_saved_audit_holds_only_the_crops_that_it_shows(work, tmp_path, capsys):
    folder = work.outputs["audit"] / "audit"
    audit = xb.load(folder)
    boxes = [example.box for pattern in audit.patterns for example in pattern.examples]
    held = list(pictures_in((folder / "model.safetensors").read_bytes()))
    assert [one.size for one in held] == [(box[2] - box[0], box[3] - box[1]) for box in boxes]
    assert max(one.width for one in held) < 120 / 2

    again = xb.load(xb.save(audit, tmp_path / "again"))
    assert f"holds {len(boxes)} crops of your images" in capsys.readouterr().err
    assert again.patterns[0].examples[0].image == audit.patterns[0].examples[0].image
    for call in (lambda: audit.remove(0), lambda: audit.contrast(0, 1)):
        with pytest.raises(xb.UsageError, match="Give their folder"):
            call()
    assert audit.contrast(0, 1, work.folder / "images").classes == tuple(audit.classes[:2])
    with pytest.raises(xb.DataError, match="not the images that were audited"):
        audit.contrast(0, 1, work.folder / "images" / "circle")


def test_no_examples_keeps_no_picture(work, tmp_path):
    assert work.run("audit", tmp_path, "--examples", "0")[0] == 0
    full = xb.load(work.outputs["audit"] / "audit")
    bare = xb.audit(
        full, work.folder / "images", cues=["border"], names=False, effects=False, examples=0
    )
    debater = xb.wrap_with_debate(bare, donors=2)
    xb.fit(debater, work.folder / "images", progress=False)
    saved = [xb.save(bare, tmp_path / "bare"), xb.save(debater, tmp_path / "bare-debate")]
    page = xb.report(debater, work.folder / "images", tmp_path / "b.html", images=1, baselines=[])
    assert not re.search(r'"(examples|precedents)":\{"', page.read_text())
    for folder in (tmp_path / "audit", tmp_path / "debate", *saved):
        assert not list(pictures_in((folder / "model.safetensors").read_bytes()))
    assert not list(tmp_path.glob("*.png"))
    pages = [(one / "report.html").read_text() for one in (work.outputs["audit"], tmp_path)]
    for crops in (r'"crops":\["data:', r'"examples":\{"'):  # of patterns, and of a debate
        assert [bool(re.search(crops, page)) for page in pages] == [True, False]
    loaded = xb.load(tmp_path / "audit")
    assert str(loaded) == str(full) and loaded.identity == full.identity
    assert loaded.plot().axes
    assert xb.report(loaded, work.folder / "images", tmp_path / "a.html", images=1, baselines=[])


def test_an_audit_that_kept_no_picture_can_still_repair(tmp_path):
    data = marked.pictures(240, 0)
    audit = xb.audit(
        marked.declared(marked.trained_net(data)), data, cues=["pattern"], names=False, examples=0
    )
    loaded = xb.load(xb.save(audit, tmp_path / "audit"), backbone=marked.Net())
    changes = loaded.remove(loaded.suspects[0], data).changes
    assert changes and changes == audit.remove(audit.suspects[0], data).changes


def test_an_old_audit_loses_its_private_parts_when_it_is_saved_again(tmp_path):
    old = Path(__file__).parents[1] / "fixtures" / "format-3-bf019f4" / "audit"
    assert leaks((old / "model.safetensors").read_bytes())
    audit = xb.load(old, backbone=marked.Net())
    audit.notes.append(f"1 .heic files, such as /home/{MARKER}/scans/{MARKER}.heic, are left out.")
    assert not any(map(leaks, contents(xb.save(audit, tmp_path / "new")).values()))
    again = xb.load(tmp_path / "new", backbone=marked.Net())
    assert again.notes[-1] == "1 .heic files, such as …, are left out."
    assert again.to_dict()["patterns"] == audit.to_dict()["patterns"]
    assert again.remove(old.parent / "patterns.json", marked.pictures(60, 0)).changes


@pytest.mark.parametrize("name", ["audit", "report", "label"])
def test_file_names_can_be_left_out_of_a_page(work, name, tmp_path):
    out = tmp_path / work.outputs[name].name
    assert work.run(name, out, "--no-file-names")[0] == 0
    named, bare = (
        (one / "report.html" if one.is_dir() else one).read_text()
        for one in (work.outputs[name], out)
    )
    assert (".png" in named or ".jpg" in named) and ".png" not in bare and ".jpg" not in bare


def test_a_download_finds_its_images_without_their_names(work, tmp_path):
    data = xb.load_images(work.folder / "images")
    other = data.classes[data.labels[0] + 1]
    (tmp_path / "c.csv").write_text(f"image,label\n{data.inputs.alias(0)},{other}\n")
    corrected = xb.load_images(work.folder / "images", corrections=tmp_path / "c.csv")
    assert (corrected.labels != data.labels).nonzero().tolist() == [[0]]


def test_a_file_outside_the_folder_does_not_name_what_holds_both(work, tmp_path):
    image = xb.load_images(work.folder / "images").paths[0]
    (tmp_path / MARKER / "images").mkdir(parents=True)
    files = [tmp_path / MARKER / "images" / "a.png", tmp_path / "b.png"]
    for file in files:
        file.write_bytes(image.read_bytes())
    (tmp_path / "t.csv").write_text(f"image,label\n{files[0]},x\n{files[1]},y\n")
    data = xb.load_images(files[0].parent, tmp_path / "t.csv")
    assert data.inputs.names() == ["a.png", "../../b.png"]


def test_a_debate_over_many_classes_of_small_images_stays_small(tmp_path):
    data = xb.datasets.shapes(300, size=32)
    net = timm.create_model("test_resnet", num_classes=200, output_stride=8)
    debater = xb.wrap_with_debate(xb.declare(net, input_size=32, check=False), precedents=0)
    xb.fit(debater, data)
    full, bare = (xb.save(debater, tmp_path / str(n), examples=n) for n in (3, 0))
    added = len(b"".join(contents(full).values())) - len(b"".join(contents(bare).values()))
    count = json.loads((full / "config.json").read_text())["crops"]
    assert count and added / count < 12 * 12 * 3 + 120  # a crop's own pixels, and a PNG's header
