"""Published and generated data sets. Each function returns `Data`, as `load_images` does."""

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
