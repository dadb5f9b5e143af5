"""Saliency maps: `attribute`, the built-in explainers, and `compare`."""
