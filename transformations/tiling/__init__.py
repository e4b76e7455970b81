"""Turns contractions and their neighbours into tiled scopes, whose intermediates are local arrays in the cache."""
