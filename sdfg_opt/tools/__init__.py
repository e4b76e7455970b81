"""`explain`, `verify`, `tune`, `save` and `load`."""
