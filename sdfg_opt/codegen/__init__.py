"""From an SDFG to source code and a launch plan."""
