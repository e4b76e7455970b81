"""Turns generated source into machine code."""
