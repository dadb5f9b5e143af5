"""What the library hands back. These hold numbers; `xbottleneck.reporting` draws them."""

from xbottleneck.results.concepts import ConceptReading, Counterfactual, Explanation, Prediction
from xbottleneck.results.debates import Argument, Debate, Debates
from xbottleneck.results.measures import Epoch, Evaluation, History

__all__ = [
    "Argument",
    "ConceptReading",
    "Counterfactual",
    "Debate",
    "Debates",
    "Epoch",
    "Evaluation",
    "Explanation",
    "History",
    "Prediction",
]
