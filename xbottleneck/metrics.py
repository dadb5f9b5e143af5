"""Standalone metrics, and the types that a plugin's metric receives and returns."""

from xbottleneck.base.statistics import Estimate
from xbottleneck.concepts.analyses.alignment import concept_alignment
from xbottleneck.concepts.analyses.information import mutual_information
from xbottleneck.concepts.metrics.trial import Trial
from xbottleneck.debate.metrics import DebateTrial
from xbottleneck.evaluation.trial import BaseTrial
from xbottleneck.saliency.trial import MapTrial

__all__ = [
    "BaseTrial",
    "DebateTrial",
    "Estimate",
    "MapTrial",
    "Trial",
    "concept_alignment",
    "mutual_information",
]
