"""`explain` on a folder or a list, and from several threads."""

import csv
import gc
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

import xbottleneck as xb


@pytest.fixture
def folder(tmp_path, shapes_data):
    (tmp_path / "images" / "deep").mkdir(parents=True)
    for name, path in zip(
        ["=cmd.png", "b, 细.png", "deep/c.png", "deep/d.png", "e.png"],
        shapes_data.paths,
        strict=False,
    ):
        shutil.copy(path, tmp_path / "images" / name)
    (tmp_path / "images" / "notes.txt").write_text("not an image")
    return tmp_path / "images"


def test_a_folder_gives_what_each_image_gives_alone(trained, folder, tmp_path):
    passes = []
    trained.backbone.register_forward_hook(lambda _, x, __: passes.append(len(x[0])))
    results = trained.explain(folder, {"large": ["yes", None, "no", None, None]}, batch_size=2)
    frame = results.to_frame()
    assert passes == [2, 2, 1] and results.names[2] == "deep/c.png"
    for at, (name, result) in enumerate(zip(results.names, results, strict=True)):
        alone = trained.explain(folder / name, {"large": ["yes", None, "no", None, None][at]})
        assert torch.allclose(result.logits, alone.logits, atol=1e-4)
        assert result.next_question == alone.next_question and result.crop_box == alone.crop_box
        assert result.image == alone.image and result["large"].corrected == (at in (0, 2))
        assert torch.equal(result["colour"].map, alone["colour"].map)
        row = frame.iloc[at]
        assert (row["image"], row["class"]) == (name, alone.class_name)
        assert row["value: shape"] == alone["shape"].value
        assert row["contribution: shape"] == pytest.approx(alone["shape"].contribution, abs=1e-4)
        assert row["reasons"].startswith(alone.reasons[0].name)
        assert f"{alone.probability:.1%}" in str(results).splitlines()[at + 1]
    assert results["e.png"].logit == results[-1].logit == results[3:][1].logit
    record = json.loads(json.dumps(results.to_dict()))
    assert record["results"][1] == {"image": "b, 细.png"} | results[1].to_dict()
    with results.to_csv(tmp_path / "all.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["image"] for row in rows[:2]] == ["'=cmd.png", "b, 细.png"]
    assert [float(row["probability"]) for row in rows] == frame["probability"].tolist()


def test_a_list_of_debates_gives_what_each_gives_alone(debater, planted):
    images = [planted.inputs[row] for row in range(3)]
    images[1] = debater.backbone.preprocessing(images[1])
    results = debater.explain(images, batch_size=2)
    for image, result, row in zip(images, results, results.to_frame().itertuples(), strict=True):
        alone = debater.explain(image)
        assert (row.verdict, row.trusted) == (alone.verdict_name, alone.trusted)
        assert result.claims == alone.claims and result.image == alone.image
        for own, other in zip(result.arguments, alone.arguments, strict=True):
            assert own.feature == other.feature and own.examples == other.examples
            assert torch.allclose(own.map, other.map, atol=1e-3)
    assert results.names[2] == "input 2" and "measured twice" in str(results)


@pytest.mark.parametrize("kind", ["trained", "debater"])
def test_results_hold_no_pixels_and_refuse_maps_of_another_image(kind, folder, request):
    def pixels():
        held = [one for one in gc.get_objects() if type(one) in (torch.Tensor, Image.Image)]
        return sum(type(one) is Image.Image or one.shape[-2:] == (64, 64) for one in held)

    model = request.getfixturevalue(kind)
    model.explain(folder / "e.png")
    before, results = pixels(), model.explain(folder)
    kept = list(results)
    assert pixels() <= before
    Image.effect_noise((64, 64), 300).save(folder / "e.png")
    with pytest.raises(xb.UsageError, match="has changed since"):
        kept[-1].plot()


def test_bad_folders_and_lists_are_refused_before_any_work(trained, folder, tmp_path):
    (folder / "torn.png").write_bytes(b"\x89PNG")
    (tmp_path / "empty").mkdir()
    for given, message in (
        (folder, "torn.png"),
        ([folder / "e.png", folder / "gone.png"], "gone.png"),
        (tmp_path / "empty", "no images under"),
        ([], "empty"),
        ([3], "got int"),
    ):
        with pytest.raises(xb.DataError, match=message):
            trained.explain(given)


def in_four_threads(work, jobs):
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(work, jobs))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("players", [None, ("greedy", "random")])
def test_debates_from_four_threads_are_the_serial_ones(players, debater, planted):
    def work(row):
        games = debater.predict([planted.inputs[row], planted.inputs[row + 1]], players=players)
        debate = debater.explain(planted.inputs[row], players=players, trace=row < 4)
        maps = [argument.map.tolist() for argument in debate.arguments]
        return [part.tolist() for part in vars(games).values()], debate.to_dict(), maps

    debater.train()
    assert in_four_threads(work, range(16)) == list(map(work, range(16)))


def test_concepts_from_four_threads_are_the_serial_ones(trained, shapes_data):
    def work(row):
        path, given = shapes_data.paths[row], {"large": row % 2}
        explanation = trained.explain(path, given)
        maps = [heat.tolist() for heat in explanation.maps.values()]
        return trained.predict(path, given).logits.tolist(), explanation.to_dict(), maps

    assert in_four_threads(work, range(16)) == list(map(work, range(16)))


def test_the_command_takes_folders_and_files(run, trained, folder, tmp_path):
    model, table, pictures = xb.save(trained, tmp_path / "m"), tmp_path / "t.csv", tmp_path / "why"
    expected = trained.explain(folder, {"large": "yes"})
    code, out, error = run("explain", model, folder, "-i", "large=yes", "--out", table, "--details")
    assert (code, out) == (0, f"{expected}\n"), error
    assert table.read_bytes() == expected.to_csv(tmp_path / "u.csv").read_bytes()
    code, out, _ = run("explain", model, folder / "deep", folder / "e.png", "--json")
    names = [(folder / name).as_posix() for name in expected.names[2:]]
    assert [one["image"] for one in json.loads(out)["results"]] == names
    run("explain", model, folder / "deep", "--plot", pictures)
    assert sorted(path.name for path in pictures.iterdir()) == ["1-c.png", "2-d.png"]
    _, out, _ = run("explain", model, folder / "e.png", "--out", table)
    assert out.startswith("Prediction: ") and len(table.read_bytes().splitlines()) == 2
    assert "name a folder" in run("explain", model, folder, "--plot", tmp_path / "a.png")[2]
    assert "name a .csv" in run("explain", model, folder, "--out", tmp_path / "a.xlsx")[2]
