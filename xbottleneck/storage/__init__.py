"""The saved format: a folder with ``config.json`` and ``model.safetensors``."""

from xbottleneck.storage.reading import load
from xbottleneck.storage.writing import save

__all__ = ["load", "save"]
