"""Models that compare images with words."""
