"""Measures of a model, and what a plugin needs to write its own."""

from xbottleneck.metrics.trial import Trial

__all__ = ["Trial"]
