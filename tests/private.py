"""Each way in which a command writes, and a search of all that it wrote."""

import base64
import io
import re

from PIL import Image

MARKER = "Jane Doe"
_OWN = "test_resnet {home}/images --checkpoint {home}/best.pt --input-size 64 --no-check"
_TABLE = "{home}/images --table {home}/labels.csv"
_SMALL = "--backbone test_resnet --no-pretrained --input-size 32 --epochs 1"
_STUDY = "--seeds 1 --epochs 1 --no-sweeps -o {out}"
# The name of what each writes, and the command. Later ones read what earlier ones wrote.
COMMANDS = {
    "audit": ("audit", f"audit {_OWN} --no-names --no-effects --images 3 -o {{out}}"),
    "remove": ("repaired", "remove {home}/out/audit {home}/images --pattern 0 -o {out}"),
    "inspect": ("sample.svg", f"inspect {_TABLE} --backbone test_resnet --plot {{out}}"),
    "annotate": (
        "concepts.csv",
        f"annotate {_TABLE} --words {{home}}/words.txt --annotator {{home}}/siglip -o {{out}}",
    ),
    "label": ("label.html", f"label {_TABLE} --place beak --images 4 --check 0 -o {{out}}"),
    "fit": ("model", f"fit {_TABLE} {_SMALL} --log-dir {{out}}-logs -o {{out}}"),
    "explain": ("table.csv", "explain {home}/out/model {image} {home}/images/circle -o {out}"),
    "explain one": ("why.svg", "explain {home}/out/model {image} --plot {out}"),
    "explain some": ("pictures", "explain {home}/out/model {image} {image} --plot {out}"),
    "debate": ("debate", f"debate {_OWN} --no-names -o {{out}}"),
    "debate one": ("debate.png", "debate {home}/out/debate {image} --plot {out}"),
    "compare": (
        "comparison",
        "compare {home}/out/model {home}/images --also {home}/out/debate --images 2 "
        "--explainer deeplift:baseline={image} --metric deletion -o {out}",
    ),
    "report": ("report.html", f"report {{home}}/out/model {_TABLE} --images 3 -o {{out}}"),
    "export": ("model.onnx", "export {home}/out/model -o {out}"),
    "reproduce concepts": (
        "concepts",
        f"reproduce concepts --folder {_TABLE} --head cem {_SMALL} {_STUDY}",
    ),
    "reproduce debates": (
        "debates",
        "reproduce debates --folder {home}/images --no-shapes --backbone plain --rounds 2 "
        f"--recipe default --classifier-epochs 1 {_STUDY}",
    ),
    "demo": ("demo", "demo -o {out}"),
}
# More options for "audit", where a test needs neither its pictures nor all of its cues.
QUICK_AUDIT = ("--cue", "border", "--examples", "0", "--no-debate")


def contents(path):
    """Of a file, or of every file in a folder."""
    files = [path] if path.is_file() else sorted(one for one in path.rglob("*") if one.is_file())
    return {file: file.read_bytes() for file in files}


def pictures_in(content):
    """Every PNG and JPEG that starts anywhere in some bytes, or in base64 within them."""
    texts = re.findall(rb"base64,([\w+/=\s]+)", content)
    for whole in (content, *map(base64.b64decode, texts)):
        for start in re.finditer(rb"\x89PNG\r\n|\xff\xd8\xff[\xdb\xe0-\xef\xfe]", whole):
            try:
                picture = Image.open(io.BytesIO(whole[start.start() :]))
                picture.load()
            except (OSError, SyntaxError, ValueError):
                continue  # weights that begin as a picture does
            yield picture


def leaks(content, marker=MARKER):
    """A PNG's colour profile is compressed, so each picture is opened too."""
    return marker.encode() in content or any(marker in str(p.info) for p in pictures_in(content))
