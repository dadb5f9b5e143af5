import json
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import typer
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.cli import demo
from xbottleneck.cli.app import app
from xbottleneck.datasets import generated

HELP = """
import contextlib, sys
from xbottleneck.cli import main
for command in ([], ["demo"], ["fit"], ["explain"], ["evaluate"], ["debate"], ["reproduce"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit(", ".join({"torch", "numpy", "pandas"} & set(sys.modules)) or 0)
"""


def test_help_does_not_import_torch():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.count("Usage:")) == (0, "", 7)


def every_command():
    top = typer.main.get_command(app).commands
    studies = top.pop("reproduce").commands
    return top | {f"reproduce {name}": command for name, command in studies.items()}


def test_help_lists_a_few_main_options_first_and_the_rest_in_panels(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    for name, command in every_command().items():
        text = run(*name.split(), "--help")[1]
        _, *parts = re.split(r"^([A-Z][^:\n]*):\n", text, flags=re.M)
        flags = [re.findall(r"^  (?:-\w, )?(--[\w-]+)", part, re.M) for part in parts[1::2]]
        panels = {title: own for title, own in zip(parts[::2], flags, strict=True) if own}
        options = [one.opts[0] for one in command.params if one.param_type_name == "option"]
        assert sorted(flag for own in flags for flag in own) == sorted([*options, "--help"]), name
        if name != "plugins":
            assert next(iter(panels)) == "Main options" and len(panels["Main options"]) <= 8, name
        assert max(map(len, text.splitlines())) <= 80, name
    assert "..." not in run("--help")[1].partition("Commands:")[2]


def test_the_demo_removes_nothing_that_its_audit_did_not_show(run, monkeypatch, tmp_path):
    suspect = SimpleNamespace(shortcuts=[], suspects=[0], patterns=[0])
    monkeypatch.setattr(generated, "stamped_shapes", lambda: xb.datasets.shapes(20))
    monkeypatch.setattr(demo, "_trained", lambda *_: None)
    monkeypatch.setattr(xb, "audit", lambda *_, **__: suspect)
    code, _, err = run("demo", "--out", tmp_path)
    assert code == 1 and "learned no shortcut" in err


def test_fit_then_explain_then_evaluate(run, shapes_folder, shapes_data, tmp_path):
    data, model = (shapes_folder, "--table", shapes_folder / "labels.csv"), tmp_path / "model"
    quick = ("--backbone", "test_vit", "--no-pretrained", "--input-size", 32, "--epochs", 2)
    code, out, _ = run("fit", *data, "--out", model, *quick, "--json")
    fitted = json.loads(out)
    assert code == 0 and len(fitted["history"]["epochs"]) == 2

    image, plot = shapes_data.paths[0], tmp_path / "why.png"
    code, out, _ = run("explain", model, image, "-i", "colour=red", "--plot", plot, "--json")
    assert json.loads(out) == xb.load(model).explain(image, {"colour": "red"}).to_dict()
    assert plot.read_bytes().startswith(b"\x89PNG")

    code, out, _ = run("evaluate", model, *data, "--json")
    assert json.loads(out).items() <= fitted.items()
    code, out, _ = run("evaluate", model, shapes_folder, "--split", "all")
    assert code == 0 and "90 inputs" in out and out.startswith("Held-out accuracy is ")

    code, out, _ = run("fit", shapes_folder, "--plain", "--out", model, *quick)
    assert code == 0 and isinstance(xb.load(model), xb.Classifier)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("explain {model} {image} -i colur=red", 'Did you mean "colour"'),
        ("explain {model} {image} -i colour", "CONCEPT=VALUE"),
        ("explain {model} {image} --plot why.doc", ".png"),
        ("explain {model} nowhere.png", "nowhere.png"),
        ("explain {folder} {image}", "no config.json"),
        ("evaluate {model} {folder} --table a.csv --test b.csv", "not both"),
        ("evaluate {model} {folder} --table nowhere.csv", "nowhere.csv"),
        ("fit {folder} --out {model}", "--plain"),
        ("fit {folder} --out {model} --table labels.csv --concept colour=red,blue", 'has "yellow"'),
        ("fit {folder} --out {model} --label shape", "--label"),
        ("fit {folder} --out {folder}", "not a saved model"),
        ("fit {folder} --out {model} --plain --backbone resnet81", 'Did you mean "resnet18"'),
        ("debate {model} {image}", "not a saved debate"),
        ("debate {model} {image} --rounds 2", "--rounds is for fitting"),
        ("debate {model} {folder}", "--out"),
        ("debate {model} {folder} --out {model}", "is an input of this command"),
        ("debate {model} {folder} --out {model}2 --con gredy", 'Did you mean "greedy"'),
        ("debate resnet18 {folder} --out {model}2 --checkpoint {image}", "cannot be read"),
        ("reproduce debates --no-shapes --out {model}2", "data sets"),
    ],
)
def test_a_mistake_is_one_message(
    run, trained, shapes_folder, shapes_data, tmp_path, command, message
):
    places = {
        "model": xb.save(trained, tmp_path / "m"),
        "folder": shapes_folder,
        "image": shapes_data.paths[0],
    }
    code, out, err = run(*(word.format(**places) for word in command.split()))
    assert (code, out) == (1, "") and err.count("Error: ") == 1 and message in err


def test_plugins(run):
    code, out, _ = run("plugins", "--json")
    assert code == 0 and json.loads(out)["bottlenecks"]["cem"] == "xbottleneck"


def test_debate_a_checkpoint_of_ones_own(run, shapes_folder, shapes_data, tmp_path):
    net, file, out = pixel_net().eval(), tmp_path / "last.pth.tar", tmp_path / "debate"
    torch.save({"epoch": 3, "state_dict": net.state_dict(prefix="module.")}, file)
    (tmp_path / "names.txt").write_bytes("a\r\nb\r\nc\r\nd é\r\n\r\n".encode("utf-8-sig"))
    given = (shapes_folder, "--checkpoint", file, "--out", out, "--classes", tmp_path / "names.txt")
    code, _, err = run("debate", "resnet18", *given)
    assert code == 1 and "does not fit" in err

    quick = ("--input-size", 64, "--epochs", 1, "--rounds", 2, "--con", "greedy", "--json")
    code, text, _ = run("debate", "test_resnet", *given, *quick)
    assert code == 0 and "faithfulness" in json.loads(text)["controls"]
    debater, x = xb.load(out), torch.randn(2, 3, 64, 64)
    assert torch.allclose(debater(x), net(x), atol=1e-6) and debater.classes[3] == "d é"

    image, plot = shapes_data.paths[0], tmp_path / "debate.png"
    for command in ("debate", "explain"):
        code, text, _ = run(command, out, image, "--plot", plot, "--json")
        assert json.loads(text) == debater.explain(image).to_dict() and plot.exists()
    code, text, _ = run("evaluate", out, shapes_folder, "--table", shapes_folder / "labels.csv")
    assert code == 0 and "surrogate_agreement" in text


def test_reproduce_debates_on_a_class_folder(run, shapes_folder, tmp_path):
    quick = "--backbone plain --rounds 2 --recipe default --seeds 1 --epochs 1 --no-shapes"
    given = ("--folder", shapes_folder, "--out", tmp_path, "--classifier-epochs", 1, "--json")
    code, text, _ = run("reproduce", "debates", *quick.split(), *given)
    swept = {(r["distance"], r["codebook_size"], r["committed"]) for r in json.loads(text)["runs"]}
    assert code == 0 and len(swept) == 4 and {one[0] for one in swept} == {"cosine"}


def test_reproduce_concepts_on_ones_own_images(run, shapes_folder, tmp_path):
    quick = "--head cem --seeds 1 --epochs 1 --sweep randint --backbone test_resnet --no-pretrained"
    given = ("--folder", shapes_folder, "--table", shapes_folder / "labels.csv", "--out", tmp_path)
    code, text, _ = run(
        "reproduce", "concepts", *quick.split(), "--input-size", 32, *given, "--details"
    )
    assert code == 0 and "Varying randint" in text and (tmp_path / "curves-wrong.png").exists()


def test_compare(run, trained, shapes_folder, tmp_path):
    model = xb.save(trained, tmp_path / "model")
    chosen = ("--explainer", "lime:samples=20,baseline=blur", "--explainer", "lime:sample=1")
    code, text, _ = run("compare", model, shapes_folder, *chosen, "--images", 2, "--json")
    *good, bad = json.loads(text)["records"]
    assert code == 0 and good[0]["explainer"] == "lime samples=20 baseline=blur"
    assert "Its options are" in bad["failure"]
    code, _, err = run("compare", "test_resnet", "--shortcut", "--also", model)
    assert code == 1 and "--also is for a folder" in err
