"""The built-in heads, registered as any plugin's are."""

from xbottleneck.bottlenecks.cbm import Boolean, Fuzzy, FuzzyLogit, Hybrid, NoConcepts
from xbottleneck.bottlenecks.cem import ConceptEmbedding
from xbottleneck.bottlenecks.saliency import concept_map
from xbottleneck.hookspecs import Register, hookimpl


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
