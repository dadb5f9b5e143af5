"""On Windows, text that is printed to a file is encoded in cp1252."""

import ast
import io
import sys
from pathlib import Path

import marked
import pytest

import xbottleneck as xb
from xbottleneck.cli import main

PACKAGE, FIXTURES = Path(xb.__file__).parent, Path(__file__).parents[1] / "fixtures"
# These are looked for in a user's tables, and are never printed.
ONLY_READ = {"base/text.py": "−\ufeff\u200b\u200e\u200f", "data/tables/values.py": "✓✔\ufe0f√☑✅"}


def test_none_of_our_own_words_is_outside_cp1252():
    odd = []
    for file in PACKAGE.rglob("*.py"):
        name, text = file.relative_to(PACKAGE).as_posix(), file.read_text("utf-8")
        if not (lacking := set(text) - set(text.encode("cp1252", "ignore").decode("cp1252"))):
            continue
        nodes = list(ast.walk(ast.parse(text)))
        docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
        odd += [
            (name, node.lineno)
            for node in nodes
            if isinstance(node, ast.Constant) and node not in docstrings
            if lacking & set(str(node.value)) - set(ONLY_READ.get(name, ""))
        ]
    assert not odd


def test_an_audit_prints_to_such_a_file():
    audit = xb.load(FIXTURES / "format-5" / "audit", backbone=marked.Net())
    print(audit, file=(file := io.TextIOWrapper(io.BytesIO(), "cp1252")), flush=True)
    assert b" -0." in file.buffer.getvalue()


def test_a_command_spells_out_a_name_that_the_encoding_lacks(tmp_path, monkeypatch):
    data = marked.pictures(12, 0)
    for row in range(len(data)):
        (folder := tmp_path / "猫犬"[row % 2]).mkdir(exist_ok=True)
        data.inputs[row].save(folder / f"{row}.png")
    monkeypatch.setattr(sys, "stdout", file := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit) as stopped:
        main(["inspect", str(tmp_path)])
    assert stopped.value.code == 0 and rb"\u732b" in file.buffer.getvalue()
