"""Concept labels from text and from a few labelled images, and checks of their quality."""
