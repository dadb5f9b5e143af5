"""How an image file becomes the picture that is preprocessed. `data.images` does the reading."""

from dataclasses import dataclass
from typing import Self

from xbottleneck.base.checks import check_choice, check_count
from xbottleneck.base.errors import UsageError

# The key, in a decoded picture's ``info``, of its bit depth. A picture that has it is not decoded
# again. With over 8 bits, a grey picture is held in floating point, from 0 to 255.
DECODED = "xbottleneck_bit_depth"


@dataclass(frozen=True)
class Decoding:
    """None leaves a question open.

    Attributes:
        mode: ``"viewer"`` turns an image by its EXIF tag, and lays transparency on white.
            ``"pillow"`` ignores both, as ``Image.open(file).convert("RGB")`` does.
        bit_depth: How many bits of a 16-bit file are in use. Larger values are white.
    """

    mode: str | None = None
    bit_depth: int | None = None

    def __post_init__(self) -> None:
        if self.mode is not None:
            check_choice("decoding", self.mode, ("viewer", "pillow"))
        if self.bit_depth is not None and not 8 <= check_count("bit_depth", self.bit_depth) <= 16:
            raise UsageError(f"bit_depth must be from 8 to 16; got {self.bit_depth}.")

    def over(self, other: "Decoding") -> Self:
        """This one, with the other's answers to its open questions."""
        return type(self)(self.mode or other.mode, self.bit_depth or other.bit_depth)


OPEN = Decoding()
# Pillow's conversion to RGB keeps the values of a 16-bit grey file up to 255.
IMAGE_FOLDER = Decoding("pillow", 8)
