"""Nothing that a person typed is lost. A warning must not be what passes these."""

import json
import shutil
from collections import defaultdict

import pandas as pd
import pytest
import typer
from private import COMMANDS, QUICK_AUDIT, contents

import xbottleneck as xb
from xbottleneck.base.files import Output
from xbottleneck.cli.app import app

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
# The file in each folder that a person might edit.
EDITED = {
    "audit": "patterns.png",
    "explain some": "1-71.png",
    "compare": "comparison.csv",
    "reproduce concepts": "concepts.md",
    "reproduce debates": "debates.csv",
    "demo": "labels.csv",
}
PICTURES = {"inspect", "explain one", "debate one"}


def copied(work, name, folder):
    """A command's output, with the seal that may lie beside it."""
    source = work.outputs[name]
    for path in (source, *source.parent.glob(f".{source.name}.*")):
        (shutil.copytree if path.is_dir() else shutil.copy)(path, folder / path.name)
    return folder / source.name


def test_every_command_that_writes_is_here():
    commands = typer.main.get_command(app).commands
    tested = {name.split()[0] for name in COMMANDS}
    assert commands.keys() - tested == {"evaluate", "cache", "plugins"}


@pytest.mark.parametrize("name", COMMANDS)
def test_twice_onto_the_same_target(work, name, tmp_path):
    out = copied(work, name, tmp_path)
    if out.is_dir():
        (out / "notes.txt").write_text("mine")
    status, said = work.run(name, out, *(["--cue", "border"] if name == "audit" else []))
    assert status == 0, said
    assert not out.is_dir() or (out / "notes.txt").read_text() == "mine"

    file = out / EDITED.get(name, "config.json") if out.is_dir() else out
    content = file.read_bytes()
    is_config = file.name == "config.json"
    file.write_bytes(content.replace(b"{", b'{"note": "mine",', 1) if is_config else content + b"x")
    before = contents(tmp_path)
    status, said = work.run(name, out)
    assert status == 1 and "--overwrite" in said and contents(tmp_path) == before


@pytest.mark.parametrize("name", ["audit", "remove", "annotate", "label", "explain", "explain one"])
def test_overwrite(work, name, tmp_path):
    out = tmp_path / work.outputs[name].name
    file = {"audit": out / "report.html", "remove": out / "config.json"}.get(name, out)
    file.parent.mkdir(exist_ok=True)
    file.write_text("mine")
    assert work.run(name, out)[0] == 1 and file.read_text() == "mine"
    quick = QUICK_AUDIT if name == "audit" else ()
    assert work.run(name, out, "--overwrite", *quick)[0] == 0 and file.read_bytes() != b"mine"


@pytest.mark.parametrize("name", COMMANDS)
def test_onto_each_other_kind_of_output(work, name, tmp_path):
    """Some write a folder beside what is there. Nothing that was there may change.

    Each command meets the outputs that have its own suffix, where only the content tells the kind.
    It also meets one of each other suffix, which varies with the command.
    """
    by_suffix, turn = defaultdict(list), list(COMMANDS).index(name)
    for one in (one for one in COMMANDS if one != name and not {one, name} <= PICTURES):
        by_suffix[work.outputs[one].suffix].append(one)
    alike = by_suffix.pop(work.outputs[name].suffix, [])
    for other in alike + [each[turn % len(each)] for each in by_suffix.values()]:
        (tmp_path / other).mkdir()
        out = copied(work, other, tmp_path / other)
        if name in EDITED and out.is_dir():
            continue  # the next test
        before = contents(tmp_path / other)
        status, said = work.run(name, out)
        assert status == 1 and "Error: " in said, (other, said)
        assert contents(tmp_path / other) == before, other


def test_folders_of_results_can_share_one_with_any_other(work, tmp_path):
    for other in ("fit", "compare", "reproduce debates", "explain some"):
        shutil.copytree(work.outputs[other], tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path)
    assert work.run("audit", tmp_path, "--cue", "border")[0] == 0
    assert work.run("reproduce concepts", tmp_path)[0] == 0
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize("name", COMMANDS)
def test_onto_a_persons_own_file(work, name, tmp_path):
    for file in {"corrections.csv", "patterns.json", "photo.png", work.outputs[name].name}:
        (tmp_path / file).write_text("image,label\na.png,cat\n")
        assert work.run(name, tmp_path / file)[0] == 1, file
        assert (tmp_path / file).read_text() == "image,label\na.png,cat\n"


def test_a_file_that_is_edited_during_the_work(tmp_path):
    output = Output(tmp_path / "a.html", "report")
    with pytest.raises(xb.StorageError, match="edited"):
        output.write(lambda: output.path.write_text("mine") and b"ours")
    assert output.path.read_text() == "mine"


def test_a_page_that_is_edited_during_an_audit(work, tmp_path, monkeypatch):
    page, real = copied(work, "audit", tmp_path) / "report.html", xb.audit
    monkeypatch.setattr(xb, "audit", lambda *a, **k: page.write_text("mine") and real(*a, **k))
    assert work.run("audit", page.parent, *QUICK_AUDIT)[0] == 1 and page.read_text() == "mine"


def test_typed_names_outlast_another_audit_and_a_repair(work, tmp_path, run):
    out = copied(work, "audit", tmp_path)
    for name in ("a ruler", "the ruler"):
        audit = xb.load(out / "audit")
        audit.patterns[0].name = name
        xb.save(audit, out / "audit")
    before = contents(out)
    assert '"the ruler"' in work.run("audit", out)[1]
    with pytest.raises(xb.StorageError, match="names that a person gave"):
        xb.save(xb.load(work.outputs["audit"] / "audit"), out / "audit")
    images = work.folder / "images"
    other = work.outputs["audit"]
    status, _, said = run("remove", other, images, "--pattern", 0, "-o", out / "audit")
    assert status == 1 and "holds a saved audit" in said and contents(out) == before


def test_a_refused_repair_keeps_the_page_of_the_saved_one(work, tmp_path, monkeypatch):
    out = copied(work, "remove", tmp_path)
    shutil.copy(work.outputs["remove"].with_suffix(".html"), tmp_path)
    before, real = contents(tmp_path), xb.Audit.remove

    def worse(*arguments, **options):
        repaired = real(*arguments, **options)
        repaired.is_worse = True
        return repaired

    monkeypatch.setattr(xb.Audit, "remove", worse)
    assert work.run("remove", out, "--no-file-names")[0] == 1
    (tmp_path / "repaired-refused.html").unlink()
    assert contents(tmp_path) == before


def test_a_second_audit_leaves_no_stale_debate(work, tmp_path):
    out = copied(work, "audit", tmp_path)
    assert (out / "debate").exists() and work.run("audit", out, *QUICK_AUDIT)[0] == 0
    assert not (out / "debate").exists() and "The debates" not in (out / "report.html").read_text()


@pytest.mark.parametrize("name", ["audit", "compare"])
def test_pictures_are_not_written_among_the_images(work, name):
    before = contents(work.folder / "images")
    status, said = work.run(name, work.folder / "images" / "out")
    assert status == 1 and "is inside" in said and contents(work.folder / "images") == before


def test_remove_after_a_kill_between_the_two_renames(work, tmp_path, run):
    out = copied(work, "audit", tmp_path)
    (out / "audit").rename(out / ".audit.previous")
    for given in (out, out / "audit"):
        images = work.folder / "images"
        assert run("remove", given, images, "--pattern", 0, "-o", tmp_path / "new")[0] == 0


def edit_schema(table):
    schema = json.loads(table.loc[0, "xbottleneck_schema"]) | {"places": {"beak": "place: beak"}}
    table["xbottleneck_schema"], table["place: beak"] = json.dumps(schema), ""
    table.loc[2, "place: beak"] = "10 20"


EDITS = {
    "an answer": ("a dot", "Yes"),
    "a soft answer": ("a dot", "0.8"),
    "a changed answer": ("colour", "red"),
    "a class": ("label", "square"),
    "a split": ("split", "val"),
    "a column": ("notes", "blurred"),
    "a model's value": ("model: a dot", "0.1234"),
    "a point": None,
    "a row": ("image", "circle/../circle/other.png"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_annotating_again_after_an_edit(work, edit, tmp_path):
    out, images = copied(work, "annotate", tmp_path), work.folder / "images"
    table = pd.read_csv(out, dtype=str).fillna("")
    if EDITS[edit]:
        column, cell = EDITS[edit]
        row = (table[column] != cell).idxmax() if column in table else 0
        table.loc[row, column] = cell
    else:
        edit_schema(table)
    table.to_csv(out, index=False, sep=";")
    typed = out.read_bytes()
    status, said = work.run("annotate", out)
    assert status == 1 and "would be lost" in said and out.read_bytes() == typed
    if edit in ("a column", "a row"):
        return

    # Once it is loaded, it can be written again, and is still safe from a fresh start.
    data = xb.load_images(images, out)
    xb.annotate(data, ["a blue thing"], annotator=work.folder / "siglip", out=out)
    again = pd.read_csv(out, dtype=str).fillna("")
    if EDITS[edit]:
        assert again.loc[row, column].rstrip("0") == cell.lower()
    else:
        assert again.loc[2, "place: beak"] == "10 20"
    assert edit == "a model's value" or work.run("annotate", out)[0] == 1
