"""Concept labels from words and from a few labelled images, and how far to believe them."""
