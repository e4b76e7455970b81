"""The classes that a pickle of a loaded module from version 0.1.0 names."""

from sdfg_opt.tools.shipping.loaded import LoadedModule, Program

__all__ = ["LoadedModule", "Program"]
