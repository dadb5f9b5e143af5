"""The metrics that suit every method, registered as any plugin's are."""

import functools

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.evaluation import label_metrics
from xbottleneck.evaluation.metric import BuiltinMetric, register_all
from xbottleneck.evaluation.trial import accuracy


@hookimpl
def register_metrics(register: Register) -> None:
    of_labels = functools.partial(BuiltinMetric, models=("labels",))
    per_label = functools.partial(of_labels, per_label=True)
    register_all(
        register,
        BuiltinMetric(accuracy, "the class, or each label, is predicted rightly", ("classes",)),
        of_labels(label_metrics.exact_match, "all of an input's labels are predicted rightly"),
        per_label(label_metrics.label_f1, "F1, mean over labels"),
        per_label(label_metrics.label_auc, "ROC AUC, mean over labels"),
        per_label(label_metrics.label_average_precision, "average precision, mean over labels"),
    )
