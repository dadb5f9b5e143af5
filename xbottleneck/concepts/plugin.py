"""The built-in heads, policies and metrics of concept models, registered as any plugin's are."""

import functools

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.concepts import policies
from xbottleneck.concepts.analyses import alignment
from xbottleneck.concepts.heads.cbm import Boolean, Fuzzy, FuzzyLogit, Hybrid, NoConcepts
from xbottleneck.concepts.heads.cem import ConceptEmbedding
from xbottleneck.concepts.metrics import (
    controls,
    location,
    mimicry,
    purity,
    scores,
    shift,
    steering,
)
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
    of_mimics = functools.partial(BuiltinMetric, models=("mimic",))
    of_words = functools.partial(BuiltinMetric, models=("model_labels",))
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
        of_mimics(mimicry.agreement, "it decides as the classifier that it mimics"),
        of_mimics(mimicry.unexplained, "the share of that one's logits that concepts leave out"),
        of_mimics(mimicry.effect_agreement, "a concept's effect matches that one's, from -1 to 1"),
        of_words(controls.word_accuracy, "a linear predictor on the model-labelled concepts"),
        of_words(controls.meaningless_accuracy, "the same on meaningless words: the control"),
        BuiltinMetric(
            purity.leakage,
            "class information in a concept beyond its truth's; random is the estimate's floor",
            default=False,
            control=purity.leakage_floor,
            many_labels=False,
        ),
        BuiltinMetric(
            purity.oracle_impurity,
            "what concepts say of each other beyond what their truths do",
            default=False,
            control=purity.impurity_of_chance,
        ),
    )
    register("localisation", location.Localisation)
    register("locality", location.Locality)
    register("shifted_accuracy", shift.ShiftedAccuracy)
