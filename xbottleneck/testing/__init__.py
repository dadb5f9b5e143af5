"""The conformance kit: one check for each kind of component.

Each takes a registered name or a factory, and that component's options. It returns nothing, or
raises a `ConformanceError` that says what to mend. None needs data, a download or pytest.
"""

from xbottleneck.testing.annotators import check_annotator
from xbottleneck.testing.bottlenecks import check_bottleneck
from xbottleneck.testing.explainers import check_explainer
from xbottleneck.testing.harness import ConformanceError
from xbottleneck.testing.metrics import check_metric
from xbottleneck.testing.players import check_player
from xbottleneck.testing.policies import check_policy

__all__ = [
    "ConformanceError",
    "check_annotator",
    "check_bottleneck",
    "check_explainer",
    "check_metric",
    "check_player",
    "check_policy",
]
