"""Images, tensors and tables as data sets; their concepts; and the task that their labels set."""
