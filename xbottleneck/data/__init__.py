"""Loading images, tensors, tables and torch data sets as `Data`, with labels and concepts."""
