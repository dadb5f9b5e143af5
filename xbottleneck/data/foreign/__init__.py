"""Readers for torch and Hugging Face data sets."""
