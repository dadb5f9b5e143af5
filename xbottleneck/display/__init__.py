"""Helpers for text, figures and pages. Each method displays its own results with them."""
