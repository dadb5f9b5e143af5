"""Add a bottleneck with no packaging, check it, train it and correct it. Needs no download.

docs/plugin-tutorial.md turns such a class into a package.
"""

from torch import Tensor, nn

import xbottleneck as xb


class Gated(xb.Bottleneck):
    """Reads the concepts through a gated layer."""

    def __init__(
        self, in_features: int, concepts: xb.Concepts, n_classes: int, width: int = 32
    ) -> None:
        super().__init__(concepts, n_classes)
        self.reader = nn.Sequential(
            nn.Linear(in_features, 2 * width), nn.GLU(), nn.Linear(width, len(concepts.slots))
        )

    def encode(self, features: Tensor) -> xb.Encoding:
        return xb.Encoding(self.reader(features))

    def code(self, encoding: xb.Encoding, corrections: Tensor | None) -> Tensor:
        return self.layout.correct(encoding.logits, corrections)


def main() -> None:
    xb.testing.check_bottleneck(Gated)
    data = xb.datasets.trig()
    with xb.register("bottlenecks", "gated", Gated):
        model = xb.wrap_with_bottleneck(nn.Identity(), data.concepts, "gated", width=64)
        xb.fit(model, data, epochs=20)
        print(xb.evaluate(model, data, ["accuracy", "concept_f1"]), end="\n\n")
        print(model.explain(data.inputs[0], intervene={data.concepts.names[0]: True}))


if __name__ == "__main__":
    main()
