"""Visual debates: a surrogate on quantized features, the rules of the game, and its players."""
