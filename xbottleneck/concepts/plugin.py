"""The built-in heads, policies and metrics of concept models, registered as any plugin's are."""

import functools

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.concepts import inquiry
from xbottleneck.concepts.analyses import alignment
from xbottleneck.concepts.explain import concept_map
from xbottleneck.concepts.heads import (
    Boolean,
    ConceptEmbedding,
    Fuzzy,
    FuzzyLogit,
    Hybrid,
    NoConcepts,
)
from xbottleneck.concepts.metrics import location, meaning, scores
from xbottleneck.evaluation.trial import BuiltinMetric, register_all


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
    register("random", lambda: inquiry.random)
    register("uncertain", lambda: inquiry.uncertain)
    register("expected_change", lambda: inquiry.expected_change)
    register("oracle", lambda: inquiry.oracle)


@hookimpl
def register_metrics(register: Register) -> None:
    of_mimics = functools.partial(BuiltinMetric, models=("mimic",))
    of_words = functools.partial(BuiltinMetric, models=("model_labels",))
    register_all(
        register,
        BuiltinMetric(scores.majority_accuracy, "always giving the commonest answer"),
        BuiltinMetric(scores.plain_accuracy, "a plain linear head on the backbone's features"),
        BuiltinMetric(scores.bottleneck_cost, "plain_accuracy less accuracy"),
        BuiltinMetric(scores.intervened_accuracy, "accuracy with every concept corrected"),
        BuiltinMetric(scores.concept_ceiling, "a predictor that sees true concepts alone"),
        BuiltinMetric(
            meaning.steerability, "the answer follows concepts corrected to another input's"
        ),
        BuiltinMetric(
            meaning.steerability_ceiling, "steerability of a predictor that sees concepts alone"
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
        of_mimics(meaning.agreement, "it decides as the classifier that it mimics"),
        of_mimics(meaning.unexplained, "the share of that one's logits that concepts leave out"),
        of_mimics(meaning.effect_agreement, "a concept's effect matches that one's, from -1 to 1"),
        of_words(scores.word_accuracy, "a linear predictor on the model-labelled concepts"),
        of_words(scores.meaningless_accuracy, "the same on meaningless words: the control"),
        BuiltinMetric(
            meaning.leakage,
            "class information in a concept beyond its truth's; random is the estimate's floor",
            default=False,
            control=meaning.leakage_floor,
            many_labels=False,
        ),
        BuiltinMetric(
            meaning.oracle_impurity,
            "what concepts say of each other beyond what their truths do",
            default=False,
            control=meaning.impurity_of_chance,
        ),
    )
    register("localisation", location.Localisation)
    register("locality", location.Locality)
    register("shifted_accuracy", scores.ShiftedAccuracy)
