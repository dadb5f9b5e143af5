"""Audits: the patterns that a classifier relies on, their names, and their removal."""
