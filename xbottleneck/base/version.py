"""The library's version, in the one place that packaging reads it from."""

__version__ = "0.4.0"
