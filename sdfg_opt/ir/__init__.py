"""The loop IR: sizes, scalar expressions, primitives and loops. It imports no DaCe."""
