"""The conformance kit: one check for each kind of component.

Each check takes a registered name, or anything that `register` takes, and the component's options.
It returns nothing, or raises a `ConformanceError` that says what to fix. No check needs data, a
download or pytest.
"""

from xbottleneck.testing.checks import (
    check_annotator,
    check_bottleneck,
    check_cue,
    check_explainer,
    check_metric,
    check_player,
    check_policy,
)
from xbottleneck.testing.harness import ConformanceError

__all__ = [
    "ConformanceError",
    "check_annotator",
    "check_bottleneck",
    "check_cue",
    "check_explainer",
    "check_metric",
    "check_player",
    "check_policy",
]
