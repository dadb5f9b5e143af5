"""Visual debates: the rules of the game, its judges and its players."""
