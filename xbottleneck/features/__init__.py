"""Running a backbone over a data set, and caching what it gives."""
