"""Checking how a model is run against the labels that its images have."""
