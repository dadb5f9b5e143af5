"""Known data sets, as the same kind of object that `load_images` returns."""

from xbottleneck.datasets.generated import dot, planted, shapes, trig, xor
from xbottleneck.datasets.published import awa2, celeba, cub, cub_places, mnist, waterbirds

__all__ = [
    "awa2",
    "celeba",
    "cub",
    "cub_places",
    "dot",
    "mnist",
    "planted",
    "shapes",
    "trig",
    "waterbirds",
    "xor",
]
