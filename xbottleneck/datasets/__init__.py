"""Known data sets, as the same kind of object that `load_images` returns."""

from xbottleneck.datasets.animals import awa2
from xbottleneck.datasets.birds import cub, cub_places
from xbottleneck.datasets.digits import mnist
from xbottleneck.datasets.drawn import planted, shapes
from xbottleneck.datasets.faces import celeba
from xbottleneck.datasets.toys import dot, trig, xor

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
    "xor",
]
