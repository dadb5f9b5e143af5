"""Finding, opening and checking image files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from xbottleneck.base.errors import DataError, first_line, warn
from xbottleneck.base.limits import MAX_IMAGE_PIXELS
from xbottleneck.base.names import printable
from xbottleneck.base.progress import progress_bar

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"}
)
_TOO_LARGE = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down"


def list_images(folder: Path) -> list[Path]:
    """Every image under a folder, sorted, without hidden files and archive litter."""
    found: list[Path] = []

    def visit(directory: Path, ancestors: frozenset[Path]) -> None:
        real = directory.resolve()
        if real in ancestors:  # a link back up the tree
            return
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
        except OSError as error:
            raise DataError(f"{directory} cannot be listed: {first_line(error)}.") from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir", "lost+found"):
                continue
            path = directory / entry.name
            if entry.is_dir():
                visit(path, ancestors | {real})
            elif path.suffix.lower() in SUFFIXES:
                found.append(path)

    visit(folder, frozenset())
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """An open image; whatever goes wrong with it becomes a `DataError` that names it."""
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise ValueError(_TOO_LARGE)
            yield image
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise DataError(f"{printable(path)}: {_TOO_LARGE}.") from error
    except UnidentifiedImageError as error:
        raise DataError(f"{printable(path)}: not an image that Pillow can read.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise DataError(f"{printable(path)}: {first_line(error)}.") from error


def open_image(
    source: str | os.PathLike[str] | Image.Image, least_side: int | None = None
) -> Image.Image:
    """An image as a viewer shows it: upright, 8 bits a channel, greyscale or RGB.

    Args:
        least_side: A JPEG may be decoded at a reduced size, with no side below this.
    """
    if not isinstance(source, Image.Image):
        with _opened(Path(source).expanduser()) as image:
            if least_side is not None:
                image.draft(None, (least_side, least_side))
            return _as_seen(image)
    try:
        if source.width * source.height > MAX_IMAGE_PIXELS:
            raise ValueError(_TOO_LARGE)
        return _as_seen(source)
    except (OSError, ValueError) as error:
        raise DataError(f"The image cannot be read: {first_line(error)}.") from error


def _as_seen(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):
        return _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _to_eight_bits(image: Image.Image) -> Image.Image:
    # Pillow's own conversion clips at 255, which turns a 16-bit image white. The scale is fixed,
    # because stretching each image would erase differences in brightness.
    pixels = np.asarray(image).astype(np.float32)
    top = 1 if image.mode == "F" else 65_535
    if not (pixels.min() >= 0 and pixels.max() <= top):
        raise ValueError(f"its pixels must lie from 0 to {top:,}; save it with 8 or 16 bits")
    if top > 1 and 0 < pixels.max() < 4096:
        warn(
            "A 16-bit image uses under a sixteenth of its range, so it is read as nearly black. "
            "If your camera records 12 bits or fewer, scale the images to the full range."
        )
    return Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))


def _inspect(path: Path) -> bytes | DataError:
    try:
        with _opened(path) as image, path.open("rb") as file:
            # An eighth-size decode still reads all of a JPEG, several times faster.
            image.draft(None, (1, 1))
            _as_seen(image)
            return hashlib.file_digest(file, "sha1").digest()
    except DataError as error:
        return error


def check_images(paths: Sequence[Path], progress: bool) -> tuple[list[bytes], list[str]]:
    """Decode every file. Returns a digest of each readable one, and a line for each of the rest."""
    distinct = list(dict.fromkeys(paths))
    results: dict[Path, bytes | DataError] = {}
    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        progress_bar("Checking images", len(distinct), progress) as bar,
    ):
        for start in range(0, len(distinct), 256):
            chunk = distinct[start : start + 256]
            results.update(zip(chunk, pool.map(_inspect, chunk), strict=True))
            bar.advance(len(chunk))
    digests = [result for path in paths if isinstance(result := results[path], bytes)]
    return digests, [str(result) for result in results.values() if isinstance(result, DataError)]
