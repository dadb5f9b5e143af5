import json
import subprocess
import sys

import pytest

import xbottleneck as xb
from xbottleneck.cli import main


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, *capsys.readouterr()

    return run


HELP = """
import contextlib, sys
from xbottleneck.cli import main
for command in ([], ["demo"], ["fit"], ["explain"], ["evaluate"], ["plugins"]):
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
sys.exit(", ".join({"torch", "numpy", "pandas"} & set(sys.modules)) or 0)
"""


def test_help_does_not_import_torch():
    done = subprocess.run([sys.executable, "-c", HELP], capture_output=True, text=True)
    assert (done.returncode, done.stderr, done.stdout.count("Usage:")) == (0, "", 6)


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
    assert code == 0 and "90 inputs" in out and "accuracy" in out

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
