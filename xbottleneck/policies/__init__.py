"""Policies: which concept to ask a person about next."""
