"""The metrics of concept models."""
