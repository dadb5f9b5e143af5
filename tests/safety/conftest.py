"""Every command that writes, run once in a folder where all that is private has one marker."""

import contextlib
import functools
import io
import shlex

import pytest
import torch
from PIL import ExifTags, Image, ImageCms, PngImagePlugin
from private import COMMANDS, MARKER
from tiny_siglip import write_siglip
from toys import pixel_net

import xbottleneck as xb
from xbottleneck.cli import main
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
    return file


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    """Its ``run(name, out)`` gives a command's status and messages. All its paths are absolute."""
    home = tmp_path_factory.mktemp("home") / f"{MARKER} 1970"
    image, net = write_private_images(home / "images"), pixel_net()
    net.reset_classifier(3)
    torch.save(net.state_dict(), home / "best.pt")
    (home / "words.txt").write_text("a red thing\na dot")
    places = {"home": home, "image": image, "siglip": write_siglip(home / "siglip")}
    shapes = generated.stamped_shapes

    class Work:
        outputs = {name: home / "out" / file for name, (file, _) in COMMANDS.items()}  # noqa: RUF012
        folder = home

        def run(self, name, out=None, *more):
            given = places | {"out": out or self.outputs[name]}
            words = [word.format(**given) for word in shlex.split(COMMANDS[name][1])]
            with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as stopped:
                patch.setenv("XBOTTLENECK_CACHE", str(home / "cache"))
                if name == "demo":  # only what it writes matters here
                    patch.setattr(generated, "stamped_shapes", lambda: shapes(120))
                    patch.setattr(xb, "declare", functools.partial(xb.declare, check=False))
                    patch.setattr(
                        xb, "report", functools.partial(xb.report, images=2, baselines=[])
                    )
                with contextlib.redirect_stderr(said := io.StringIO()):
                    main([*words, *more])
            return stopped.value.code, said.getvalue()

    for name in COMMANDS:
        status, said = Work().run(name)
        assert status == 0, said
    return Work()
