"""Concept models, which predict through named concepts that a person can correct."""
