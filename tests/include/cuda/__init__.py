"""Tests of the layer under generated CUDA code: prelude, compiler, launcher and emulator."""
