"""The built-in heads, registered as any plugin's are."""

from xbottleneck.bottlenecks.cbm import Boolean, Fuzzy, FuzzyLogit, Hybrid, NoConcepts
from xbottleneck.bottlenecks.cem import ConceptEmbedding
from xbottleneck.hookspecs import Register, hookimpl


@hookimpl
def register_bottlenecks(register: Register) -> None:
    register("cem", ConceptEmbedding)
    register("boolean", Boolean)
    register("fuzzy", Fuzzy)
    register("fuzzy_logit", FuzzyLogit)
    register("hybrid", Hybrid)
    register("no_concepts", NoConcepts)
