"""Cues, and the experiments that show whether a model or its data relies on them."""
