"""Experiments that run many fits, and that resume when interrupted."""
