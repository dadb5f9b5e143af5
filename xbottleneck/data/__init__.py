"""Images, tensors and tables as data sets, and their features."""
