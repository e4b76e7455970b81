"""Custom `autograd.Function`s: both methods traced, or else the whole function as one step of PyTorch's."""
