"""`fit`, `evaluate`, `save`, `load` and `export`, for every method alike."""
