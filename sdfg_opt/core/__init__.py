"""The bottom layer: sizes, element types, scalar primitives, and the canonical form of our SDFGs."""
