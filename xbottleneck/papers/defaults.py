"""The studies' default settings. The commands import this module, so it must not import torch."""

HEADS = ("no_concepts", "boolean", "fuzzy", "hybrid", "cem")
SWEEPS = ("randint", "embedding_size", "share", "backbone")
BACKBONES = ("plain", "resnet18", "densenet121")
ROUNDS = (4, 6, 10)
SHARES = (0.1, 0.25, 0.5, 0.75, 1.0)
