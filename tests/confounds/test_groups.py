"""Accuracy within groups, the differences between two audits, and the cues' conformance."""

import dataclasses

import marked
import numpy as np
import pandas as pd
import pytest
import torch

import xbottleneck as xb
from xbottleneck.base.statistics import Estimate
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.swaps.findings import Differences

pytestmark = pytest.mark.filterwarnings("ignore::xbottleneck.XBottleneckWarning")
QUICK = {"names": False, "effects": False, "progress": False}


def biased():
    return marked.declared(marked.trained_net(marked.pictures(150, 0)), check=False)


def written(data, folder):
    files = [f"{data.classes[label]}/{row}.png" for row, label in enumerate(data.labels)]
    for row, file in enumerate(files):
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(folder / file)
    return pd.DataFrame({"image": files, "label": [file.split("/")[0] for file in files]})


def test_a_column_s_groups_match_a_count_by_hand(tmp_path):
    table = written(marked.pictures(120, 4, lambda _, row: row % 2), tmp_path)
    table["Site"], table["age"] = ["plain", "stamped"] * 60, range(120)
    table.loc[1, "Site"] = ""
    data, net = xb.load_images(tmp_path, table, concepts=[]), biased()
    audit = xb.audit(net, data, by=["site", "age"], cues=[], **QUICK)
    table["right"] = np.array(marked.CLASSES)[net(marked.batch(data)).argmax(1)] == table.label
    by_hand = table.replace("", "empty or NA").groupby(["Site", "label"]).right.mean().to_dict()
    found = {(g.value, g.class_name): g.accuracy for g in audit.groups if g.by == "Site"}
    assert found == pytest.approx(by_hand)
    worst = audit.groups.worst
    assert (
        worst.value == "stamped" and worst.accuracy < 0.3 and worst.accuracy.high > worst.accuracy
    )
    assert worst.mistakes == [row for row in worst.rows if not table.right[row]]
    assert len({group.value for group in audit.groups if group.by == "age"}) == 4
    assert f"The worst group is {worst}" in str(audit)


@pytest.mark.parametrize(
    "cell",
    [
        lambda row: f"{60 * (row % 2) + row / 9:.2f}" if row else "#DIV/0!",
        lambda row: "NA" if row % 2 else "EU",
    ],
    ids=["an error among numbers", "a site called NA"],
)
def test_no_cell_makes_a_weak_group_vanish(cell, tmp_path):
    table = written(marked.pictures(150, 4, lambda _, row: row % 2), tmp_path)
    table.assign(site=list(map(cell, range(150)))).to_csv(tmp_path / "table.csv", index=False)
    data = xb.load_images(tmp_path, tmp_path / "table.csv", concepts=[])
    audit = xb.audit(biased(), data, by="site", cues=[], **QUICK)
    assert sorted(row for group in audit.groups for row in group.rows) == list(range(150))
    assert audit.groups.worst.accuracy < 0.3 and "It is weak on" in audit.doubts[0]


def test_held_out_figures_lead_and_say_so(tmp_path):
    train, test = marked.pictures(150, 0), marked.pictures(90, 4, lambda _, row: row % 2)
    for name, own in {"train": train, "test": test}.items():
        written(own, tmp_path / name)
    data, net = xb.load_images(tmp_path), biased()
    audit = xb.audit(net, data, by={"all": [0] * 240}, cues=[], **QUICK)
    is_right = (net(marked.batch(test)).argmax(1) == test.labels).numpy()
    assert audit.held_out_accuracy == pytest.approx(is_right.mean()) != audit.accuracy
    by_hand = {name: is_right[test.labels == at].mean() for at, name in enumerate(test.classes)}
    assert {one.class_name: one.accuracy for one in audit.groups} == pytest.approx(by_hand)
    assert "on 30 held-out images" in str(audit.groups.worst)
    page = xb.report(audit, data, tmp_path / "a.html", split="all", baselines=[], images=1)
    lead = f"{is_right.mean():.1%} of images are classified correctly. Measured on 90 held-out"
    assert lead in page.read_text("utf-8")


def test_groups_are_guessed_from_the_background():
    def scenes(count, seed, is_usual):
        data = marked.pictures(count, seed, lambda *_: False)
        places = [
            (label + (not is_usual(row))) % 3 for row, label in enumerate(data.labels.tolist())
        ]
        pixels = data.inputs.pixels.copy()
        pixels[:, :10] += 60 * np.eye(3, dtype=np.uint8)[places][:, None, None]
        return dataclasses.replace(data, inputs=ImageArrays(pixels)), np.array(places)

    net = marked.declared(marked.trained_net(scenes(150, 0, lambda _: True)[0]), check=False)
    (data, places), options = scenes(180, 1, lambda row: row % 2), {"cues": ["background"], **QUICK}
    options["subject"] = [[12, 12, 38, 38]] * 180
    guessed = xb.audit(net, data, **options).groups
    unusual = sorted(row for group in guessed if group.value == "unusual" for row in group.rows)
    assert unusual == list(range(0, 180, 2)) and guessed.worst.value == "unusual"
    true = xb.audit(net, data, by={"place": places}, **options).groups
    assert guessed.worst.accuracy == true.worst.accuracy < 0.5

    plain = marked.pictures(180, 1, lambda *_: False)
    assert not xb.audit(marked.declared(marked.trained_net(plain)), plain, **options).groups


def finding(cue, name, verdict, extra, reach=0.05):
    figure = Estimate(extra, extra - reach, extra + reach)
    return xb.Finding(cue, name, verdict, figure, Estimate(0, 0, 0), figure, None, 64, 0.3)


def test_differences_are_keyed_by_cue_and_class():
    older = [
        finding(cue, "a", "relies", 0.5) for cue in ("border", "tone", "grain", "mine", "pattern")
    ]
    newer = [
        finding("border", "A", "relies", 0.55),
        finding("tone", "a", "relies", 0.6),
        finding("grain", "a", "no sign", 0),
        finding("border", "b", "relies", 0.4),
        finding("pattern", "a", "relies", 0.2),
        finding("pattern", "a", "relies", 0.3),
    ]
    changes = Differences.between(older, newer)
    assert (changes.new, changes.gone, changes.untested) == ([newer[3]], [older[2]], [older[3]])
    assert (changes.larger, changes.smaller) == ([(older[1], newer[1])], [(older[4], newer[5])])
    assert changes.is_worse and not Differences.between(older, newer[:1]).is_worse
    assert len(str(changes).splitlines()) == 5


@pytest.mark.parametrize("name", xb.available("cues"))
def test_every_built_in_cue_conforms(name):
    sides = {"left": 0, "top": 0, "right": 0.5, "bottom": 0.5}
    xb.testing.check_cue(name, **sides if name == "region" else {})


@pytest.mark.parametrize(
    ("swap", "message"),
    [
        (lambda images, donors: images, "changed nothing"),
        (lambda images, donors: donors, "keeps nothing"),
        (lambda images, donors: images / 2, "ignores its donors"),
        (lambda images, donors: images + donors, "from 0 to 1"),
        (lambda images, donors: (images + donors.mean(0)) / 2, "in a batch than alone"),
        (lambda images, donors: images.lerp(donors, torch.rand(())), "two results"),
    ],
)
def test_a_faulty_cue_is_told_what_to_mend(swap, message):
    with pytest.raises(xb.testing.ConformanceError, match=message):
        xb.testing.check_cue(swap)
