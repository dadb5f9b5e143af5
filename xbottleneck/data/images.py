"""Finding, opening and checking image files."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from xbottleneck.base.errors import DataError, first_line, warn
from xbottleneck.base.limits import MAX_IMAGE_PIXELS
from xbottleneck.base.names import printable
from xbottleneck.base.progress import progress_bar

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"}
)
_TOO_DARK = (
    "A 16-bit image uses under a sixteenth of its range, so it is read as nearly black. "
    "If your camera records 12 bits or fewer, scale the images to the full range."
)
_TOO_LARGE = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down"


# Images that Pillow cannot read as it comes.
_UNREAD = frozenset(
    {".heic", ".heif", ".jxl", ".dcm", ".dicom", ".nii", ".svs", ".ndpi", ".czi", ".exr", ".svg"}
    | {".psd", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2"}
)


def walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """Every image under a folder, sorted; and the images and links that cannot be read.

    Hidden files and archive litter are passed over.
    """
    found: list[Path] = []
    unread: list[Path] = []
    readable = SUFFIXES | ({".heic", ".heif"} & set(Image.EXTENSION))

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
            is_broken = entry.is_symlink() and not os.path.exists(path)  # noqa: PTH110
            if not is_broken and entry.is_dir():
                visit(path, ancestors | {real})
            elif path.suffix.lower() in readable:
                found.append(path)
            elif is_broken or path.suffix.lower() in _UNREAD:
                unread.append(path)

    visit(folder, frozenset())
    return found, unread


def describe_unread(paths: Sequence[Path]) -> list[str]:
    """A sentence for each kind of file that `walk` could not read."""
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        kinds.setdefault(path.suffix.lower() if path.suffix.lower() in _UNREAD else "", []).append(
            path
        )
    sentences = []
    for suffix, own in kinds.items():
        what, advice = f"{suffix} files", "Convert them to PNG or JPEG."
        if suffix in (".heic", ".heif"):
            advice += " Or install pillow-heif, and call its register_heif_opener() first."
        elif not suffix:
            what, advice = "links that lead nowhere", "Mend or remove them."
        sentences.append(
            f"{len(own):,} {what}, such as {printable(own[0])}, cannot be read and are left out. "
            + advice
        )
    return sentences


def list_images(folder: Path) -> list[Path]:
    """The images under a folder, with a warning about any that cannot be read."""
    found, unread = walk(folder)
    for sentence in describe_unread(unread):
        warn(sentence)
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
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        warn("A TIFF has several pages, and only the first is read. Save each as its own file.")
    # Pillow keeps only the high byte of 16-bit colour.
    is_deep = image.mode != "I;16" and ";16" in str(getattr(image, "tile", ""))
    image = ImageOps.exif_transpose(image)
    if is_deep and image.mode.startswith("RGB") and 0 < np.asarray(image)[..., :3].max() < 16:
        warn(_TOO_DARK)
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
        warn(_TOO_DARK)
    return Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))


def upright_size(path: Path) -> tuple[int, int]:
    """The size of what `open_image` gives, without decoding it."""
    with _opened(path) as image:
        is_turned = image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation, 1) > 4
        return (image.height, image.width) if is_turned else image.size


def file_digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha1").digest()
    except OSError as error:
        raise DataError(f"{printable(path)}: {first_line(error)}.") from error


def _inspect(path: Path) -> bytes | DataError:
    try:
        with _opened(path) as image:
            # An eighth-size decode still reads all of a JPEG, several times faster.
            image.draft(None, (1, 1))
            _as_seen(image)
        return file_digest(path)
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
