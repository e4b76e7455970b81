"""Turns a call of a module into a trace of ATen operators."""
