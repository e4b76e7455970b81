"""The backward graph of an SDFG, by DaCe's autodiff engine with our rules for tasklets and library nodes."""
