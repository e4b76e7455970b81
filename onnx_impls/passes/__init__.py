"""Hooks that work on whole operators, before those become maps."""
