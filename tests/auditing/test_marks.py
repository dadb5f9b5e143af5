"""The file of marks, as `allow` and `remove` read it."""

import json

import marked
import pytest

import xbottleneck as xb
from xbottleneck.auditing.marks import Allowed
from xbottleneck.auditing.removal import chosen_by

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
FINE = {"cue": "border", "class": "red", "mark": "fine"}


@pytest.fixture
def write(tmp_path):
    def write(encoding="utf-8", **content):
        head = {"format": "xbottleneck-patterns", "version": 2, "audit": "", "patterns": []}
        (tmp_path / "marks.json").write_text(
            json.dumps(head | {"findings": []} | content), encoding
        )
        return tmp_path / "marks.json"

    return write


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_only_what_is_marked_as_fine_is_allowed(write, encoding):
    tone = [FINE | {"cue": "tone", "class": None}, FINE | {"cue": "tone", "mark": "shortcut"}]
    path = write(encoding, findings=[FINE, *tone, FINE | {"cue": "one that is not tested"}])
    for given in (path, str(path), [path]):
        allowed = Allowed(given, ["border", "tone"], ["red", "blue"])
        found = [
            (cue, at) for cue in ("border", "tone") for at in (0, 1, None) if allowed.has(cue, at)
        ]
        assert found == [("border", 0), ("tone", None)] and not allowed.has_whole("tone")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"findings": [FINE | {"mark": "ok"}]}, '"border" for "red" has "mark": "ok"'),
        ({"findings": [FINE, FINE | {"mark": "shortcut"}]}, "twice"),
        ({"findings": [{"cue": "border", "mark": "fine"}]}, "lacks 'class'"),
        ({"findings": [FINE | {"class": "teal"}]}, "teal"),
        ({"version": 3}, "upgrade"),
    ],
)
def test_a_bad_file_allows_nothing(write, content, message):
    with pytest.raises(xb.XBottleneckError, match=message):
        Allowed(write(**content), ["border"], ["red", "blue"])


def test_an_unmarked_shortcut_is_removed_but_not_by_a_file_that_could_not_mark_it(write):
    data = marked.pictures(150, 0)
    net = marked.declared(marked.trained_net(data))
    audit = xb.audit(net, data, cues=["border", "tone"], subject=None, names=False, effects=False)
    border = [one for one in audit.shortcuts if one.cue == "border"]
    assert border and set(chosen_by(audit, write(audit=audit.identity))[0]) == set(audit.shortcuts)
    fine = [FINE | {"class": one.class_name} for one in border]
    chosen, fair = chosen_by(audit, write(audit=audit.identity, findings=fine))
    assert set(fair) == set(border) and set(chosen) == set(audit.shortcuts) - set(border)
    first = write(
        audit=audit.identity, version=1, patterns=[{"id": 1, "name": "", "irrelevant": True}]
    )
    assert chosen_by(audit, first)[0] == [audit.patterns[1]]
