"""Known data sets, as the same kind of object that `load_images` returns."""

from xbottleneck.datasets.drawn import shapes

__all__ = ["shapes"]
