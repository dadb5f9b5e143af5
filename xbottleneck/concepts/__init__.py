"""What concepts are: their names and slots, their arithmetic, and corrections to them."""

from xbottleneck.concepts.layout import SlotLayout
from xbottleneck.concepts.schema import Concept, Concepts, ConceptsLike

__all__ = ["Concept", "Concepts", "ConceptsLike", "SlotLayout"]
