"""Finding the recurring regions from which a classifier draws its evidence."""
