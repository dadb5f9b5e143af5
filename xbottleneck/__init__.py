"""Make a timm image model explain itself through concepts that a person can correct, and debates."""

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
from xbottleneck.hookspecs import hookimpl
from xbottleneck.registry import available
from xbottleneck.version import __version__

if TYPE_CHECKING:
    from xbottleneck import datasets, metrics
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
    from xbottleneck.data.tensors import load_tensors
    from xbottleneck.debate.model import Debater
    from xbottleneck.debate.players import Player
    from xbottleneck.debate.view import GameView, Seat
    from xbottleneck.debate.wrapping import wrap_with_debate
    from xbottleneck.metrics.evaluation import evaluate
    from xbottleneck.protocols import Bottleneck, Encoding
    from xbottleneck.results import Evaluation, Explanation, History, Prediction
    from xbottleneck.results.debates import Argument, Debate, Debates
    from xbottleneck.results.studies import Study
    from xbottleneck.storage import load, save
    from xbottleneck.studies.debates import reproduce_debates
    from xbottleneck.training.fitting import fit

# Imported on first use, so that the command's --help does not wait for torch.
_LAZY = {
    "bottlenecks.loss": ("ConceptLoss",),
    "bottlenecks.model": ("Classifier", "ConceptModel"),
    "bottlenecks.wrapping": ("wrap_classifier", "wrap_with_bottleneck", "wrap_with_cem"),
    "concepts": ("Concept", "Concepts"),
    "data.dataset": ("Data",),
    "data.files": ("load_images",),
    "data.tensors": ("load_tensors",),
    "debate.model": ("Debater",),
    "debate.players": ("Player",),
    "debate.view": ("GameView", "Seat"),
    "debate.wrapping": ("wrap_with_debate",),
    "metrics.evaluation": ("evaluate",),
    "protocols": ("Bottleneck", "Encoding"),
    "results": ("Evaluation", "Explanation", "History", "Prediction"),
    "results.debates": ("Argument", "Debate", "Debates"),
    "results.studies": ("Study",),
    "studies.debates": ("reproduce_debates",),
    "storage": ("load", "save"),
    "training.fitting": ("fit",),
}

__all__ = [
    "Argument",
    "Bottleneck",
    "Classifier",
    "Concept",
    "ConceptLoss",
    "ConceptModel",
    "Concepts",
    "Data",
    "DataError",
    "Debate",
    "Debater",
    "Debates",
    "Encoding",
    "Evaluation",
    "Explanation",
    "GameView",
    "History",
    "NotApplicable",
    "Player",
    "PluginError",
    "Prediction",
    "Seat",
    "StorageError",
    "Study",
    "TrainingError",
    "UsageError",
    "XBottleneckError",
    "XBottleneckWarning",
    "__version__",
    "available",
    "datasets",
    "evaluate",
    "fit",
    "hookimpl",
    "load",
    "load_images",
    "load_tensors",
    "metrics",
    "reproduce_debates",
    "save",
    "wrap_classifier",
    "wrap_with_bottleneck",
    "wrap_with_cem",
    "wrap_with_debate",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name in ("datasets", "metrics"):
            return importlib.import_module(f"{__name__}.{name}")
        for module, names in _LAZY.items():
            if name in names:
                return getattr(importlib.import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
