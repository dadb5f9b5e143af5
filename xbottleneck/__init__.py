"""Make a timm image model explain itself through correctable concepts and debates."""

import importlib
from typing import TYPE_CHECKING, Any

from xbottleneck.errors import (
    DataError,
    NotApplicable,
    PluginError,
    StorageError,
    TrainingError,
    UsageError,
    XBottleneckError,
    XBottleneckWarning,
)
from xbottleneck.hookspecs import Register, hookimpl
from xbottleneck.parallel import alone
from xbottleneck.registry import Registration, available, register, unregister
from xbottleneck.version import __version__

if TYPE_CHECKING:
    from xbottleneck import datasets, metrics, testing
    from xbottleneck.attribution.running import attribute
    from xbottleneck.bottlenecks.loss import ConceptLoss
    from xbottleneck.bottlenecks.model import Classifier, ConceptModel
    from xbottleneck.bottlenecks.wrapping import (
        wrap_classifier,
        wrap_with_bottleneck,
        wrap_with_cem,
    )
    from xbottleneck.concepts import Concept, Concepts
    from xbottleneck.data.dataset import Data
    from xbottleneck.data.files import load_images
    from xbottleneck.data.housekeeping import cache_size, clear_cache
    from xbottleneck.data.tensors import load_tensors
    from xbottleneck.debate.model import Debater
    from xbottleneck.debate.players import Player
    from xbottleneck.debate.rules import Outcome
    from xbottleneck.debate.view import GameView, Seat
    from xbottleneck.debate.wrapping import wrap_with_debate
    from xbottleneck.exporting import export
    from xbottleneck.inquiry import Inquiry, Policy
    from xbottleneck.metrics.evaluation import evaluate
    from xbottleneck.metrics.trial import Metric
    from xbottleneck.protocols import Bottleneck, Encoding
    from xbottleneck.request import Explainer, Request, Shares
    from xbottleneck.results import Evaluation, Explanation, History, Prediction
    from xbottleneck.results.analyses import (
        Alignment,
        Curves,
        InformationPlane,
        Neighbours,
        Probes,
        Projection,
    )
    from xbottleneck.results.comparisons import Comparison
    from xbottleneck.results.concepts import Counterfactual
    from xbottleneck.results.debates import Argument, Debate, Debates
    from xbottleneck.results.maps import Attribution
    from xbottleneck.results.studies import Study
    from xbottleneck.storage import load, save
    from xbottleneck.studies.comparing import compare
    from xbottleneck.studies.concepts import reproduce_concepts
    from xbottleneck.studies.curves import intervention_curves
    from xbottleneck.studies.debates import reproduce_debates
    from xbottleneck.studies.geometry import concept_neighbours, concept_tsne
    from xbottleneck.studies.plane import information_plane
    from xbottleneck.studies.probes import probe_concepts
    from xbottleneck.studies.reports import report
    from xbottleneck.studies.shortcut import compare_on_shortcut
    from xbottleneck.training.fitting import fit

# Imported on first use, so that the command's --help does not wait for torch.
_LAZY = {
    "attribution.running": ("attribute",),
    "bottlenecks.loss": ("ConceptLoss",),
    "bottlenecks.model": ("Classifier", "ConceptModel"),
    "bottlenecks.wrapping": ("wrap_classifier", "wrap_with_bottleneck", "wrap_with_cem"),
    "concepts": ("Concept", "Concepts"),
    "data.dataset": ("Data",),
    "data.files": ("load_images",),
    "data.housekeeping": ("cache_size", "clear_cache"),
    "data.tensors": ("load_tensors",),
    "debate.model": ("Debater",),
    "debate.players": ("Player",),
    "debate.rules": ("Outcome",),
    "debate.view": ("GameView", "Seat"),
    "debate.wrapping": ("wrap_with_debate",),
    "exporting": ("export",),
    "inquiry": ("Inquiry", "Policy"),
    "metrics.evaluation": ("evaluate",),
    "metrics.trial": ("Metric",),
    "protocols": ("Bottleneck", "Encoding"),
    "request": ("Explainer", "Request", "Shares"),
    "results": ("Evaluation", "Explanation", "History", "Prediction"),
    "results.analyses": (
        "Alignment",
        "Curves",
        "InformationPlane",
        "Neighbours",
        "Probes",
        "Projection",
    ),
    "results.comparisons": ("Comparison",),
    "results.concepts": ("Counterfactual",),
    "results.debates": ("Argument", "Debate", "Debates"),
    "results.maps": ("Attribution",),
    "results.studies": ("Study",),
    "storage": ("load", "save"),
    "studies.comparing": ("compare",),
    "studies.concepts": ("reproduce_concepts",),
    "studies.curves": ("intervention_curves",),
    "studies.debates": ("reproduce_debates",),
    "studies.geometry": ("concept_neighbours", "concept_tsne"),
    "studies.plane": ("information_plane",),
    "studies.probes": ("probe_concepts",),
    "studies.reports": ("report",),
    "studies.shortcut": ("compare_on_shortcut",),
    "training.fitting": ("fit",),
}

__all__ = [
    "Alignment",
    "Argument",
    "Attribution",
    "Bottleneck",
    "Classifier",
    "Comparison",
    "Concept",
    "ConceptLoss",
    "ConceptModel",
    "Concepts",
    "Counterfactual",
    "Curves",
    "Data",
    "DataError",
    "Debate",
    "Debater",
    "Debates",
    "Encoding",
    "Evaluation",
    "Explainer",
    "Explanation",
    "GameView",
    "History",
    "InformationPlane",
    "Inquiry",
    "Metric",
    "Neighbours",
    "NotApplicable",
    "Outcome",
    "Player",
    "PluginError",
    "Policy",
    "Prediction",
    "Probes",
    "Projection",
    "Register",
    "Registration",
    "Request",
    "Seat",
    "Shares",
    "StorageError",
    "Study",
    "TrainingError",
    "UsageError",
    "XBottleneckError",
    "XBottleneckWarning",
    "__version__",
    "alone",
    "attribute",
    "available",
    "cache_size",
    "clear_cache",
    "compare",
    "compare_on_shortcut",
    "concept_neighbours",
    "concept_tsne",
    "datasets",
    "evaluate",
    "export",
    "fit",
    "hookimpl",
    "information_plane",
    "intervention_curves",
    "load",
    "load_images",
    "load_tensors",
    "metrics",
    "probe_concepts",
    "register",
    "report",
    "reproduce_concepts",
    "reproduce_debates",
    "save",
    "testing",
    "unregister",
    "wrap_classifier",
    "wrap_with_bottleneck",
    "wrap_with_cem",
    "wrap_with_debate",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("datasets", "metrics", "testing"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
