"""The NumPy-style operands that an operator's implementation is written with."""
