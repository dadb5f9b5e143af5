"""Known data sets, as the same kind of object that `load_images` returns."""

from xbottleneck.datasets.birds import cub
from xbottleneck.datasets.digits import mnist
from xbottleneck.datasets.drawn import planted, shapes

__all__ = ["cub", "mnist", "planted", "shapes"]
