"""The built-in annotator, registered as any plugin's is."""

from xbottleneck.base.hookspecs import Register, hookimpl
from xbottleneck.labelling.annotators import ImageTextAnnotator


@hookimpl
def register_annotators(register: Register) -> None:
    register("siglip", ImageTextAnnotator)
