"""Decides which build serves a call."""
