"""`Audit.remove`: retraining a classifier without a shortcut, and judging the result."""
