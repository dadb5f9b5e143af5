"""Checking a model's preprocessing, weights and class order against labelled images."""
