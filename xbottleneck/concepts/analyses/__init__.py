"""Deeper studies of a concept model: alignment, information, curves, probes and neighbours."""
