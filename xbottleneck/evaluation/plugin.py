"""The metrics that suit every method, registered as any plugin's are."""

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.evaluation.metric import BuiltinMetric, register_all
from xbottleneck.evaluation.trial import accuracy


@hookimpl
def register_metrics(register: Register) -> None:
    register_all(register, BuiltinMetric(accuracy, "class predicted rightly", ("classes",)))
