"""Loops in a trace: `scan`, and finding and rolling up those that Python has unrolled."""
