"""Data sets of other libraries: torch's and Hugging Face's."""
