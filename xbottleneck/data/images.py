"""Finding, opening and checking image files."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from xbottleneck.base.errors import MAX_IMAGE_PIXELS, DataError, first_line, warn
from xbottleneck.base.progress import progress_bar
from xbottleneck.base.text import printable, quote
from xbottleneck.data.duplicates import SIGNATURE_SIDE, signature
from xbottleneck.models.preprocessing import DECODED, OPEN, Decoding

SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"}
    | {".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"}
)
_BIT_DEPTHS = (8, 10, 12, 14, 16)
_TOO_LARGE = f"it is over the limit of {MAX_IMAGE_PIXELS:,} pixels; scale it down"
# Image formats that Pillow cannot read without a plugin.
_UNREAD = frozenset(
    {".heic", ".heif", ".jxl", ".dcm", ".dicom", ".nii", ".svs", ".ndpi", ".czi", ".exr", ".svg"}
    | {".psd", ".raw", ".cr2", ".cr3", ".nef", ".arw", ".dng", ".orf", ".raf", ".rw2"}
)


def walk(folder: Path) -> tuple[list[Path], list[Path]]:
    """The sorted images under a folder, and the unsupported images and broken links.

    Hidden files and folders such as ``__MACOSX`` are skipped.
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


def such_as(file: Path) -> str:
    """A clause that names an example file. `without_example` removes it again."""
    return f", such as {quote(file.as_posix())},"


def without_example(sentence: str) -> str:
    return re.sub(r', such as ".*",', "", sentence)


def describe_unread(paths: Sequence[Path], folder: Path) -> list[str]:
    """A sentence for each kind of file that `walk` could not read."""
    kinds: dict[str, list[Path]] = {}
    for path in paths:
        suffix = path.suffix.lower()
        kinds.setdefault(suffix if suffix in _UNREAD else "", []).append(path)
    sentences = []
    for suffix, own in kinds.items():
        what, advice = f"{suffix} files", "Convert them to PNG or JPEG."
        if suffix in (".heic", ".heif"):
            advice += " Or install pillow-heif, and call its register_heif_opener() first."
        elif not suffix:
            what, advice = "broken links", "Fix or remove them."
        example = such_as(own[0].relative_to(folder))
        sentences.append(f"{len(own):,} {what}{example} cannot be read and are left out. {advice}")
    return sentences


def list_images(folder: Path) -> list[Path]:
    """The images under a folder, with a warning about any that cannot be read."""
    found, unread = walk(folder)
    for sentence in describe_unread(unread, folder):
        warn(sentence)
    return found


@contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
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
    source: str | os.PathLike[str] | Image.Image,
    decoding: Decoding = OPEN,
    least_side: int | None = None,
) -> Image.Image:
    """Decode an image to grey or RGB, from 0 to 255. Grey with over 8 bits is floating-point.

    Args:
        decoding: By default, decode as a viewer does, with the fewest bits that hold the values.
        least_side: A JPEG may be decoded at a reduced size, with no side below this.
    """
    if not isinstance(source, Image.Image):
        with opened(Path(source).expanduser()) as image:
            if least_side is not None:
                image.draft(None, (least_side, least_side))
            return _decoded(image, decoding)
    try:
        if source.width * source.height > MAX_IMAGE_PIXELS:
            raise ValueError(_TOO_LARGE)
        return source if DECODED in source.info else _decoded(source, decoding)
    except (OSError, ValueError) as error:
        raise DataError(f"The image cannot be read: {first_line(error)}.") from error


def _decoded(image: Image.Image, decoding: Decoding) -> Image.Image:
    if image.format == "TIFF" and getattr(image, "n_frames", 1) > 1:
        warn("A TIFF has several pages, and only the first is read. Save each as its own file.")
    depth, is_viewed, values = 8, decoding.mode != "pillow", _deep_values(image)
    # Pillow clips 16-bit grey, but keeps the upper 8 bits of colour.
    if values is not None and (values.ndim == 2 or decoding.bit_depth != 8):
        depth = decoding.bit_depth or (16 if image.mode == "F" else _bits_for(values.max()))
        image = _scaled(image, values, depth)
    image = ImageOps.exif_transpose(image) if is_viewed else image.copy()
    if is_viewed and image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image if image.mode in ("L", "RGB", "F") else image.convert("RGB")
    image.info[DECODED] = depth
    return image


def _deep_values(image: Image.Image) -> np.ndarray | None:
    """H×W or H×W×3 values, if the image has over 8 bits a channel."""
    if image.mode == "F" or image.mode.startswith("I"):
        values, top = np.asarray(image), 1 if image.mode == "F" else 65_535
        if not (values.min() >= 0 and values.max() <= top):
            raise ValueError(f"its pixels must lie from 0 to {top:,}; save it with 8 or 16 bits")
        return values
    if not (_is_deep_colour(image) and (path := getattr(image, "filename", None))):
        return None
    # Pillow reads one byte of each value. Told the other byte order, it reads the other one.
    with Image.open(path) as again:
        again.tile = [tile._replace(args=_other_byte(tile.args)) for tile in again.tile]
        high, low = (np.asarray(one)[..., :3].astype(np.uint16) for one in (image, again))
    return high << 8 | low


def _is_deep_colour(image: Image.Image) -> bool:
    return bool(re.search(r"'RGBA?;16[BLN]'", str(getattr(image, "tile", ""))))


def _other_byte(arguments: Any) -> Any:
    if isinstance(arguments, tuple):
        return _other_byte(arguments[0]), *arguments[1:]
    is_big = arguments[-1] == "B" or (arguments[-1] == "N" and sys.byteorder == "big")
    return arguments[:-1] + ("L" if is_big else "B")


def _bits_for(largest: float) -> int:
    return next(bits for bits in _BIT_DEPTHS if largest < 2**bits)


def _scaled(image: Image.Image, values: np.ndarray, depth: int) -> Image.Image:
    """Scale by the bit depth. Stretching each image's own range would erase its brightness."""
    if values.ndim == 3:
        scaled = Image.fromarray((values >> (depth - 8)).clip(max=255).astype(np.uint8))
        if image.mode == "RGBA":
            scaled.putalpha(image.getchannel("A"))
    elif depth == 8 and image.mode != "F":
        scaled = Image.fromarray(values.clip(max=255).astype(np.uint8))
    else:
        top = 1 if image.mode == "F" else 2**depth - 1
        scaled = Image.fromarray(values.clip(max=top).astype(np.float32) * 255 / top)
    scaled.info = {"exif": image.getexif().tobytes()}
    return scaled


def _orientation(image: Image.Image) -> int:
    """The EXIF tag that is still to be applied. Pillow turns a TIFF as it opens it."""
    return 1 if image.format == "TIFF" else image.getexif().get(ExifTags.Base.Orientation, 1)


def image_size(path: Path, decoding: Decoding = OPEN) -> tuple[int, int]:
    """The size of what `open_image` gives, without decoding it."""
    with opened(path) as image:
        is_turned = decoding.mode != "pillow" and _orientation(image) > 4
        return (image.height, image.width) if is_turned else image.size


def unturned(path: Path, x: float, y: float) -> tuple[float, float]:
    """Where a point of the upright image lies in the pixels as they are stored."""
    with opened(path) as image:
        orientation, (width, height) = _orientation(image), image.size
    x, y = (y, x) if orientation > 4 else (x, y)
    x = width - x if orientation in (2, 3, 7, 8) else x
    return x, height - y if orientation in (3, 4, 6, 7) else y


class FileFacts(NamedTuple):
    """The properties of a file that make image loaders disagree.

    Attributes:
        is_ambiguous: Whether the file has transparency, an EXIF rotation, or over 8 bits.
        bit_depth: For a 16-bit file, the fewest bits that hold its values.
    """

    is_ambiguous: bool
    bit_depth: int | None


def _facts(image: Image.Image) -> FileFacts:
    values = _deep_values(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else 255
    has_alpha = bool(np.min(np.asarray(alpha)) < 255)
    is_ambiguous = values is not None or has_alpha or _orientation(image) in range(2, 9)
    depth = None if values is None or image.mode == "F" else _bits_for(values.max())
    return FileFacts(is_ambiguous, depth)


def file_facts(path: Path) -> FileFacts:
    with opened(path) as image:
        return _facts(image)


def file_properties(path: Path) -> tuple[int, int, str, float]:
    """An image's width, height, format with colour mode, and mean JPEG quantization step."""
    with opened(path) as image:
        steps = getattr(image, "quantization", {}).get(0, [0])
        return image.width, image.height, f"{image.format} {image.mode}", float(np.mean(steps))


def file_digest(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha1").digest()
    except OSError as error:
        raise DataError(f"{printable(path)}: {first_line(error)}.") from error


class Checked(NamedTuple):
    """The digest, facts and `signature` of each readable file, and an error for each broken one."""

    digests: list[bytes]
    broken: list[str]
    facts: list[FileFacts]
    signatures: list[bytes]


def _inspect(path: Path) -> tuple[bytes, FileFacts, bytes] | DataError:
    try:
        with opened(path) as image:
            # A reduced decode still reads all of a JPEG, several times faster.
            image.draft(None, (SIGNATURE_SIDE, SIGNATURE_SIDE))
            facts, decoded = _facts(image), _decoded(image, OPEN)
        return file_digest(path), facts, signature(decoded)
    except DataError as error:
        return error


def check_images(paths: Sequence[Path], progress: bool) -> Checked:
    """Decode every file."""
    distinct = list(dict.fromkeys(paths))
    results: dict[Path, tuple[bytes, FileFacts, bytes] | DataError] = {}
    with (
        ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool,
        progress_bar("Checking images", len(distinct), progress) as bar,
    ):
        for start in range(0, len(distinct), 256):
            chunk = distinct[start : start + 256]
            results.update(zip(chunk, pool.map(_inspect, chunk), strict=True))
            bar.advance(len(chunk))
    read = [result for path in paths if isinstance(result := results[path], tuple)]
    broken = [str(result) for result in results.values() if isinstance(result, DataError)]
    digests, facts, signatures = ([one[at] for one in read] for at in range(3))
    return Checked(digests, broken, facts, signatures)  # type: ignore[arg-type]
