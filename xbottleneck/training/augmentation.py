"""The default augmentation for fine-tuning."""

import torch
from PIL import Image

_MOST_SHIFT = 0.06


def flip_and_shift(image: Image.Image) -> Image.Image:
    """Mirror half of the images, and move each a little.

    Colour, size and shape are left alone, because they are so often the concepts.
    """
    flip, across, down = torch.rand(3).tolist()
    if flip < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    x, y = (
        round((2 * draw - 1) * _MOST_SHIFT * side)
        for draw, side in zip((across, down), image.size, strict=True)
    )
    # Pasting over the original fills the uncovered edge with its own border, rather than black.
    shifted = image.copy()
    shifted.paste(image, (x, y))
    return shifted
