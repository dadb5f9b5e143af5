"""Measures of a model, and what a plugin needs to write its own."""

from xbottleneck.metrics.cas import concept_alignment
from xbottleneck.metrics.debate_trial import DebateTrial
from xbottleneck.metrics.information import mutual_information
from xbottleneck.metrics.intervals import Estimate
from xbottleneck.metrics.map_trial import MapTrial
from xbottleneck.metrics.trial import Trial

__all__ = [
    "DebateTrial",
    "Estimate",
    "MapTrial",
    "Trial",
    "concept_alignment",
    "mutual_information",
]
