import csv
import json

import pytest

import xbottleneck as xb
from xbottleneck.papers import concept_study as concepts
from xbottleneck.papers import debate_study as debates

TINY = {"backbones": ["plain"], "rounds": [1], "images": 60, "classifier_epochs": 1, "epochs": 1}


def test_an_interrupted_study_of_debates_resumes(tmp_path, monkeypatch):
    datasets = {"=a|b": xb.datasets.shapes(200, size=32)}
    settings = {**TINY, "seeds": 2, "sweeps": False, "progress": False}
    real, started = debates._run, []

    def stopping_at_the_third(*arguments):
        started.append(arguments[-1])
        if len(started) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(debates, "_run", stopping_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        xb.reproduce_debates(tmp_path, datasets, **settings)
    next((tmp_path / "runs").iterdir()).write_text('{"resu')
    study = xb.reproduce_debates(tmp_path, datasets, **settings)
    assert (len(started), len(study.runs)) == (6, 4)
    assert len(list((tmp_path / "classifiers").iterdir())) == 1

    ours = [run["faithfulness"] for run in study.runs if run["recipe"] == "default"]
    header, row = study.tables[0].rows
    assert row[header.index("default")].startswith(f"{sum(ours) / 2:.3f} ± ")
    assert "=a\\|b" in (tmp_path / "debates.md").read_text(encoding="utf-8")
    with (tmp_path / "debates.csv").open(encoding="utf-8") as file:
        assert [line["data"] for line in csv.DictReader(file)] == ["'=a|b"] * 4
    assert json.loads(json.dumps(study.to_dict()))["runs"] == study.runs


def test_a_wrong_backbone_is_refused_before_any_work(tmp_path):
    with pytest.raises(xb.UsageError, match='Did you mean "resnet18"'):
        xb.reproduce_debates(tmp_path, {"shapes": xb.datasets.shapes(30)}, backbones=["resnet81"])
    assert not list(tmp_path.iterdir())


def test_the_study_of_concepts_writes_its_tables_and_resumes(tmp_path, monkeypatch):
    datasets = {"xor": xb.datasets.xor(200)}
    settings = {"heads": ["fuzzy", "cem"], "seeds": 2, "epochs": 2, "progress": False}
    study = xb.reproduce_concepts(tmp_path, datasets, sweeps=["share", "backbone"], **settings)
    assert len(study.runs) == 8 and all(file.stat().st_size for file in study.files)
    assert {"accuracy-cas.png", "sweep-share.png"} < {file.name for file in study.files}
    # With two seeds, Student's interval is 12.706 times half of their difference.
    first, second = (100 * r["accuracy"] for r in study.runs[:4] if r["head"] == "cem")
    expected = f"{(first + second) / 2:.1f} ± {12.7062 * abs(first - second) / 2:.1f}"
    assert study.tables[0].rows[2][:4] == ["xor", "cem", expected, "99.17"]

    monkeypatch.setattr(concepts, "fit", None)
    again = xb.reproduce_concepts(tmp_path, datasets, sweeps=[], **settings)
    assert again.tables[0] == study.tables[0]
