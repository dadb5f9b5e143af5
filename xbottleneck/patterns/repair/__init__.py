"""`Audit.remove`: a repair that learns from swaps, and a verdict on it."""
