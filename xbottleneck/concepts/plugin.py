"""Registers the built-in heads, policies and metrics of concept models."""

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.concepts import heads, inquiry
from xbottleneck.concepts.analyses import alignment
from xbottleneck.concepts.explain import concept_map
from xbottleneck.concepts.metrics import location, meaning, scores
from xbottleneck.evaluation.trial import MetricTraits, registering


@hookimpl
def register_bottlenecks(register: Register) -> None:
    register("cem", heads.ConceptEmbedding)
    register("boolean", heads.Boolean)
    register("fuzzy", heads.Fuzzy)
    register("fuzzy_logit", heads.FuzzyLogit)
    register("hybrid", heads.Hybrid)
    register("no_concepts", heads.NoConcepts)


@hookimpl
def register_explainers(register: Register) -> None:
    register("concepts", concept_map)


@hookimpl
def register_policies(register: Register) -> None:
    register("random", inquiry.random)
    register("uncertain", inquiry.uncertain)
    register("expected_change", inquiry.expected_change)
    register("oracle", inquiry.oracle)


@hookimpl
def register_metrics(register: Register) -> None:
    add = registering(register, MetricTraits(default=True, many_labels=True))
    optional = registering(register, MetricTraits(many_labels=True))
    of_mimics = registering(
        register, MetricTraits(models=("mimic",), default=True, many_labels=True)
    )
    add(scores.majority_accuracy, "always predicting the most common class")
    add(scores.plain_accuracy, "a plain linear head on the backbone's features")
    add(scores.bottleneck_cost, "plain_accuracy minus accuracy")
    add(scores.intervened_accuracy, "accuracy after intervening on every concept")
    add(scores.concept_ceiling, "a predictor that sees only the true concepts")
    add(
        meaning.steerability, "the prediction follows an intervention with another input's concepts"
    )
    add(meaning.steerability_ceiling, "steerability of a predictor that sees only concepts")
    optional(
        alignment.cas,
        "concept alignment; random is with shuffled labels",
        control=alignment.cas_floor,
    )
    add(scores.concept_accuracy, "the value is predicted correctly, mean over concepts")
    add(scores.concept_f1, "macro-F1, mean over concepts")
    add(scores.concept_auc, "ROC AUC, mean over concepts")
    of_mimics(meaning.agreement, "the prediction matches the original classifier's")
    of_mimics(meaning.unexplained, "the share of the original's logits that concepts leave out")
    of_mimics(meaning.effect_agreement, "concept effects match the original's, from -1 to 1")
    words = ("model_labels",)
    add(scores.word_accuracy, "a linear predictor on the model-labelled concepts", models=words)
    add(
        scores.meaningless_accuracy, "the control: word_accuracy on meaningless words", models=words
    )
    optional(
        meaning.leakage,
        "class information in a concept beyond its true value; random is the estimate's floor",
        control=meaning.leakage_floor,
        many_labels=False,
    )
    optional(
        meaning.oracle_impurity,
        "how much better concepts predict each other than their true values do",
        control=meaning.impurity_of_chance,
    )
    register("localisation", location.Localisation)
    register("locality", location.Locality)
    register("shifted_accuracy", scores.ShiftedAccuracy)
