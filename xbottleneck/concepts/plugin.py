"""The built-in heads, policies and metrics of concept models, registered as any plugin's are."""

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.concepts import policies
from xbottleneck.concepts.analyses import alignment
from xbottleneck.concepts.heads.cbm import Boolean, Fuzzy, FuzzyLogit, Hybrid, NoConcepts
from xbottleneck.concepts.heads.cem import ConceptEmbedding
from xbottleneck.concepts.metrics import controls, scores, steering
from xbottleneck.concepts.saliency import concept_map
from xbottleneck.evaluation.metric import BuiltinMetric, register_all


@hookimpl
def register_bottlenecks(register: Register) -> None:
    register("cem", ConceptEmbedding)
    register("boolean", Boolean)
    register("fuzzy", Fuzzy)
    register("fuzzy_logit", FuzzyLogit)
    register("hybrid", Hybrid)
    register("no_concepts", NoConcepts)


@hookimpl
def register_explainers(register: Register) -> None:
    register("concepts", lambda: concept_map)


@hookimpl
def register_policies(register: Register) -> None:
    register("random", lambda: policies.random)
    register("uncertain", lambda: policies.uncertain)
    register("expected_change", lambda: policies.expected_change)
    register("oracle", lambda: policies.oracle)


@hookimpl
def register_metrics(register: Register) -> None:
    register_all(
        register,
        BuiltinMetric(controls.majority_accuracy, "always giving the commonest answer"),
        BuiltinMetric(controls.plain_accuracy, "a plain linear head on the backbone's features"),
        BuiltinMetric(controls.bottleneck_cost, "plain_accuracy less accuracy"),
        BuiltinMetric(scores.intervened_accuracy, "accuracy with every concept corrected"),
        BuiltinMetric(controls.concept_ceiling, "a predictor that sees true concepts alone"),
        BuiltinMetric(
            steering.steerability, "the answer follows concepts corrected to another input's"
        ),
        BuiltinMetric(
            steering.steerability_ceiling, "steerability of a predictor that sees concepts alone"
        ),
        BuiltinMetric(
            alignment.cas,
            "concept alignment; random is with shuffled labels",
            default=False,
            control=alignment.cas_floor,
        ),
        BuiltinMetric(scores.concept_accuracy, "the value is read rightly, mean over concepts"),
        BuiltinMetric(scores.concept_f1, "macro-F1, mean over concepts"),
        BuiltinMetric(scores.concept_auc, "ROC AUC, mean over concepts"),
    )
