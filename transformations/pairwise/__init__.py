"""Runs a chain of work over a pair of long axes tile by tile, so that no array of the size of both exists."""
