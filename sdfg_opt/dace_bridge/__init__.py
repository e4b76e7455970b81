"""Converts between the loop IR and SDFGs, and holds every workaround for DaCe."""
