"""Concept heads, and the model that joins one to a backbone."""
