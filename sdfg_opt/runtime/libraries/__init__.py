"""The library calls that a launch plan makes."""
