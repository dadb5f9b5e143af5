"""The judge and the players of "Explaining Image Classification with Visual Debates"."""
