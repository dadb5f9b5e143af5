"""Running a model over the rows of a data set, and caching its outputs."""
