"""Every command that writes, run once in a folder where all that is private has one marker."""

import contextlib
import io
import json
import os
import shlex

import pytest
import torch
from filelock import FileLock
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from private import COMMANDS, MARKER
from tiny_siglip import write_siglip
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.cli import demo, main
from xbottleneck.datasets import generated


def write_private_images(folder):
    data, exif, rows = xb.datasets.shapes(72, size=120), Image.Exif(), ["image,label,colour"]
    exif[ExifTags.Base.ImageDescription] = MARKER
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes() + MARKER.encode()
    (text := PngImagePlugin.PngInfo()).add_text("comment", MARKER)
    for row in range(len(data)):
        colour, shape = data.classes[data.labels[row]].split()
        file = folder / shape / f"{row}.{'jpg' if row % 2 else 'png'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        data.inputs[row].save(file, exif=exif, icc_profile=profile, comment=MARKER, pnginfo=text)
        rows.append(f"{file},{shape},{colour}")
    (folder / shape / "stray.heic").write_text(MARKER)
    (folder.parent / "labels.csv").write_text("\n".join([*rows[:-1], rows[1]]))


class Work:
    """The private folder, and what each command wrote in it. All of its paths are absolute."""

    def __init__(self, home):
        self.folder, self._demo_steps = home, {}
        self.outputs = {name: home / "out" / file for name, (file, _) in COMMANDS.items()}
        self.printed = home.parent / "printed.json"

    def fill(self):
        write_private_images(self.folder / "images")
        net = pixel_net()
        net.reset_classifier(3)
        torch.save(net.state_dict(), self.folder / "best.pt")
        (self.folder / "words.txt").write_text("a red thing\na dot")
        write_siglip(self.folder / "siglip")
        printed = {}
        for name in COMMANDS:
            with contextlib.redirect_stdout(answer := io.StringIO()):
                status, said = self.run(name)
            assert status == 0, said
            printed[name] = answer.getvalue(), said
        self.printed.write_text(json.dumps(printed))

    def run(self, name, out=None, *more):
        """Return the command's exit status and its messages."""
        places = {"home": self.folder, "out": out or self.outputs[name]}
        places |= {"image": next(self.folder.glob("images/*/71.jpg"))}
        words = [word.format(**places) for word in shlex.split(COMMANDS[name][1])]
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
            patch.setenv("XBOTTLENECK_CACHE", str(self.folder / "cache"))
            if name == "demo":
                self._shrink_demo(patch)
            with contextlib.redirect_stderr(said := io.StringIO()):
                main([*words, *more])
        return stopped.value.code, said.getvalue()

    def _shrink_demo(self, patch):
        """Only what the demo writes matters here, so a second run reuses its slow steps."""

        def only_once(owner, name):
            real = getattr(owner, name)

            def remembered(*given, **options):
                if name not in self._demo_steps:
                    self._demo_steps[name] = real(*given, **options)
                return self._demo_steps[name]

            patch.setattr(owner, name, remembered)

        def override(owner, name, **options):
            real = getattr(owner, name)
            patch.setattr(owner, name, lambda *given, **own: real(*given, **own | options))

        override(generated, "stamped_shapes", count=240)
        override(xb, "declare", check=False)
        override(xb, "audit", cues=["border"], effects=False)
        override(xb, "report", images=2, baselines=[])
        for step in ((demo, "_trained"), (xb, "audit"), (xb.Audit, "remove")):
            only_once(*step)


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    """The workers share one folder, which the first of them fills. Tests must not change it."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root
    work = Work(root / "home" / f"{MARKER} 1970")
    with FileLock(root / "home.lock"):
        if not (root / "home.done").exists():
            work.fill()
            (root / "home.done").touch()
    return work
