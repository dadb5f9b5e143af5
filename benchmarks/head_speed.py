"""The CEM head at 112 concepts, 512 features and 200 classes, against others.

Each takes the same step: class and concept cross-entropy, no RandInt, and fused AdamW.
"""

import functools
from collections.abc import Callable

import torch
from timing import medians, show
from torch import Tensor, nn
from torch.nn import functional

import xbottleneck as xb

CONCEPTS, FEATURES, CLASSES, SIZE, BATCH = 112, 512, 200, 16, 128
NAMES = [f"c{index}" for index in range(CONCEPTS)]


class Ours(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = xb.wrap_with_cem(nn.Identity(), NAMES, classes=CLASSES)
        self.model(torch.zeros(1, FEATURES))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        encoding = self.model.head.encode(x)
        return self.model.head.classify(encoding), encoding.logits


class Products(nn.Module):
    """Our head's two large matrix products, with nothing between them."""

    def __init__(self) -> None:
        super().__init__()
        self.embedder = nn.Linear(FEATURES, 2 * CONCEPTS * SIZE)
        self.predictor = nn.Linear(CONCEPTS * SIZE, CLASSES)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        mixed, rest = self.embedder(x).chunk(2, 1)
        return self.predictor(mixed), rest[:, :CONCEPTS]


class Loop(nn.Module):
    """A layer for each concept, called in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.embedders = nn.ModuleList(nn.Linear(FEATURES, 2 * SIZE) for _ in NAMES)
        self.scorer, self.predictor = nn.Linear(2 * SIZE, 1), nn.Linear(CONCEPTS * SIZE, CLASSES)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits, mixed = [], []
        for embedder in self.embedders:
            pair = functional.leaky_relu(embedder(x))
            logits.append(self.scorer(pair))
            chance = logits[-1].sigmoid()
            mixed.append(chance * pair[:, :SIZE] + (1 - chance) * pair[:, SIZE:])
        return self.predictor(torch.cat(mixed, 1)), torch.cat(logits, 1)


class Peer(nn.Module):
    """pytorch-concepts' CEM. It makes one embedding from the features where we make two."""

    def __init__(self) -> None:
        import torch_concepts

        super().__init__()
        sizes = [1] * CONCEPTS + [CLASSES]
        named = torch_concepts.Annotations(labels=[*NAMES, "class"], cardinalities=sizes)
        self.model = torch_concepts.nn.ConceptEmbeddingModel(FEATURES, named, "class", SIZE)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(query=["concepts", "tasks"], input=x).logits.tensor
        return logits[:, CONCEPTS:], logits[:, :CONCEPTS]


class PeerLayers(nn.Module):
    """The same model's layers, without the cost of its graphical model around them."""

    def __init__(self) -> None:
        import torch_concepts
        from torch_concepts import nn as layers

        super().__init__()
        named = torch_concepts.Annotations(labels=NAMES, cardinalities=[1] * CONCEPTS)
        self.embedder = layers.LinearEmbeddingEncoder(FEATURES, SIZE, CONCEPTS)
        self.scorer = layers.LinearEmbeddingToConcept(SIZE, 1)
        self.predictor = layers.MixConceptEmbeddingToConcept(named, SIZE, CLASSES)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.embedder(x)
        logits = self.scorer(embeddings).flatten(1)
        return self.predictor(concepts=logits.sigmoid(), embeddings=embeddings), logits


def main() -> None:
    torch.manual_seed(0)
    heads = {
        "ours": Ours(),
        "our matrix products alone": Products(),
        "pytorch-concepts": Peer(),
        "its layers alone": PeerLayers(),
        "a loop over concepts": Loop(),
    }
    x, labels = torch.randn(BATCH, FEATURES), torch.randint(CLASSES, (BATCH,))
    truth = torch.randint(2, (BATCH, CONCEPTS)).float()

    def stepping(head: nn.Module) -> Callable[[], None]:
        optimizer = torch.optim.AdamW(head.parameters(), lr=1e-6, fused=True)

        def step() -> None:
            classes, concepts = head(x)
            loss = functional.binary_cross_entropy_with_logits(concepts, truth)
            optimizer.zero_grad()
            (loss + functional.cross_entropy(classes, labels)).backward()
            optimizer.step()

        return step

    show("Head, a training step", medians({n: stepping(h) for n, h in heads.items()}, 60))
    with torch.no_grad():
        calls = {name: functools.partial(head.eval(), x[:1]) for name, head in heads.items()}
        show("Head, one image", medians(calls, 30, calls_each=20))


if __name__ == "__main__":
    main()
