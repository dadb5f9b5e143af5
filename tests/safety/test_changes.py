"""A folder of outputs changes whole or not at all, and an input never changes."""

import errno
import json
import os
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from private import contents

import xbottleneck as xb
from xbottleneck.base.changes import together
from xbottleneck.base.files import Output, surviving_folder

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
# As `remove` writes them: files in a folder, and a page beside it.
NAMES = ("out/weights.txt", "out/notes.md", "out.html")


def write(folder, word, names=NAMES):
    with together():
        for name in NAMES:
            output = Output(folder / name, "test")
            output.write_text(word) if name in names else output.discard()


def words(folder):
    return {n: (folder / n).read_text().split()[0] for n in NAMES if (folder / n).exists()}


def hidden(folder):
    return [file.name for file in folder.rglob(".*") if not file.name.endswith(".xbottleneck")]


@pytest.mark.parametrize("names", [NAMES, NAMES[::2]])
def test_a_kill_at_any_step_never_leaves_old_beside_new(names, tmp_path, monkeypatch):
    """A copy of the folder, taken before a step, is what a kill just then would leave."""
    write(live := tmp_path / "live", "old")
    left = []

    def watched(real):
        def step(*arguments, **options):
            left.append(shutil.copytree(live, tmp_path / str(len(left))))
            return real(*arguments, **options)

        return step

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, watched(getattr(os, name)))
        write(live, "new", names)
    old, new = dict.fromkeys(NAMES, "old"), dict.fromkeys(names, "new")
    assert words(live) == new and not hidden(live)
    assert any(words(folder) not in (old, new) for folder in left)
    for at, folder in enumerate(left):
        assert len(set(words(folder).values())) <= 1
        assert "out.html" not in words(folder) or words(folder) in (old, new)
        if at % 2:
            surviving_folder(folder / "out")
            assert words(folder) in (old, new)
        write(folder, "next")
        assert words(folder) == dict.fromkeys(NAMES, "next")


@pytest.mark.parametrize("call", range(1, 9))
def test_a_rename_that_fails_is_undone(call, tmp_path, monkeypatch):
    """Windows refuses to rename a file that another program has open."""
    write(tmp_path, "old")
    before, real, calls = contents(tmp_path), os.rename, []

    def rename(*arguments):
        calls.append(arguments)
        if len(calls) == call:
            raise PermissionError(errno.EACCES, "The file is in use")
        real(*arguments)

    monkeypatch.setattr(os, "rename", rename)
    with pytest.raises(xb.StorageError, match="in use"):
        write(tmp_path, "new")
    assert contents(tmp_path) == before


def test_writers_at_the_same_time_take_turns(tmp_path, monkeypatch):
    real, ready = os.rename, threading.Barrier(3)
    monkeypatch.setattr(os, "rename", lambda *paths: time.sleep(0.003) or real(*paths))
    wanted = {"a": NAMES, "b": NAMES[::2], "c": NAMES[1:]}

    def job(word):
        with together():
            write(tmp_path, word, wanted[word])
            ready.wait(10)

    for _ in range(3):
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(job, wanted))
        assert words(tmp_path) in [dict.fromkeys(names, word) for word, names in wanted.items()]
        assert not hidden(tmp_path)


def test_a_journal_from_elsewhere_cannot_touch_other_files(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "mine.txt").write_text("mine")
    journal = '{"token": "00", "targets": ["../mine.txt"]}'
    (tmp_path / "model" / ".xbottleneck.journal").write_text(journal)
    surviving_folder(tmp_path / "model")
    assert contents(tmp_path) == {tmp_path / "mine.txt": b"mine"}


@pytest.mark.parametrize(
    ("name", "last", "other"),
    [
        ("remove", "repaired.html", ["--pattern", "1", "--seed", "1", "--force"]),
        ("audit", "report.html", ["--seed", "1", "--no-debate", "--cue", "border"]),
        ("explain some", "2-71.png", ["--intervene", "colour=blue"]),
    ],
)
def test_a_disk_that_fills_at_the_last_file(work, name, last, other, tmp_path, monkeypatch):
    source, real = work.outputs[name], Path.write_bytes
    out = shutil.copytree(source, tmp_path / source.name)
    if name == "remove":
        shutil.copy(source.with_suffix(".html"), tmp_path)
    before = contents(tmp_path), {file: file.stat().st_ino for file in contents(tmp_path)}

    def write_bytes(file, content):
        if last in file.name:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(file, content)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    status, said = work.run(name, out, *other)
    assert status == 1 and f"{last} could not be written: No space left" in said
    assert (contents(tmp_path), {file: file.stat().st_ino for file in contents(tmp_path)}) == before


@pytest.mark.parametrize(
    "command",
    [
        "remove {home}/out/audit {home}/images --pattern 0 -o {home}/out/audit/audit",
        "audit {home}/out/audit/debate {home}/images -o {home}/out/audit",
        "fit {home}/images --plain --backbone {home}/out/model -o {home}/out/model",
        "inspect {home}/images --table {home}/labels.csv --csv {home}/labels.csv",
        "explain {home}/out/model {home}/out/debate.png --plot {home}/out/debate.png",
    ],
)
def test_an_input_is_never_replaced(work, run, command):
    before = contents(work.folder / "out"), contents(work.folder / "labels.csv")
    status, _, said = run(*(w.format(home=work.folder) for w in command.split()), "--overwrite")
    assert status == 1 and "is an input of this command" in said
    assert (contents(work.folder / "out"), contents(work.folder / "labels.csv")) == before


def test_only_a_model_that_is_read_counts_as_an_input(run, tmp_path, monkeypatch):
    """The folder of images holds the output, and another option has the output's name."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1" / "model", "audit")
    status, _, said = run("fit", ".", "--subject", "audit", "-o", "audit")
    assert status == 1 and "no images" in said


@pytest.mark.parametrize("damage", ["a digit", "cut short", "a key", "a key, with no checksum"])
def test_a_damaged_baseline_is_named(work, damage, tmp_path):
    file = shutil.copytree(work.outputs["audit"], tmp_path / "old") / "audit" / "config.json"
    text = file.read_text("utf-8")
    damaged = {
        "a digit": text.replace('"threshold": 0.1', '"threshold": 0.7'),
        "cut short": text[:-50],
    }.get(damage, text.replace('"findings"', '"fundings"'))
    if "no checksum" in damage:
        damaged = json.dumps(json.loads(damaged) | {"config_sha256": "edited"})
    file.write_text(damaged, "utf-8")
    status, said = work.run("audit", tmp_path / "new", "--baseline", str(tmp_path / "old"))
    assert status == 1 and f"Error: {file} " in said and not (tmp_path / "new").exists()
