"""The place of `sdfg_opt.tools.shipping` in version 0.1.0, which pickles of loaded modules name."""
