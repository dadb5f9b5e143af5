"""The check of an annotator."""

from typing import Any

import torch

from xbottleneck.base.devices import CPU
from xbottleneck.data.inputs import ImageArrays
from xbottleneck.data.schema import Concepts
from xbottleneck.labelling.annotators import CheckedAnnotator, Query
from xbottleneck.testing.harness import Candidate, examining, repeated, require, step


def check_annotator(annotator: Candidate, **options: Any) -> None:
    """Probabilities for each image and slot, determinism, and no effect of the order."""
    concepts = Concepts({"spots": None, "colour": ["red", "green", "blue"]})
    texts = [["spots"], ["red", "scarlet"], ["green"], ["blue"]]
    with examining("annotators", annotator) as name, step("annotating"):
        pixels = torch.randint(256, (5, 1, 1, 3), dtype=torch.uint8).repeat(1, 24, 32, 1)

        def ask(order: list[int]) -> torch.Tensor:
            query = Query(
                ImageArrays(pixels[order].numpy()), concepts, texts, [""], CPU, False, False
            )
            return CheckedAnnotator((name, options))(query)

        ask([0])
        usual = repeated(lambda: ask([0, 1, 2, 3, 4]), "Take a seed as an option.")
        require(
            torch.allclose(ask([4, 3, 2, 1, 0]).flip(0).double(), usual, atol=0.02, equal_nan=True),
            "Reversing the images did not reverse the answers. Give a row for each, in order.",
        )
