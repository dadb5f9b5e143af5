"""Measures of a model, and what a plugin needs to write its own."""

from xbottleneck.base.statistics import Estimate
from xbottleneck.concepts.analyses.alignment import concept_alignment
from xbottleneck.concepts.analyses.information import mutual_information
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.debate.metrics import DebateTrial
from xbottleneck.saliency.metrics import MapTrial

__all__ = [
    "DebateTrial",
    "Estimate",
    "MapTrial",
    "Trial",
    "concept_alignment",
    "mutual_information",
]
