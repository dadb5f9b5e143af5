"""Cues, subject masks, and the swap test that measures reliance on a cue."""
