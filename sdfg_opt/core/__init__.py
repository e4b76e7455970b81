"""Import paths that released manuals show. The modules live elsewhere, and nothing in the package imports these."""

import importlib
import sys

_HOMES = {
    "graph": "sdfg_opt.dace_bridge.graph",
    "operations": "sdfg_opt.ir.operations",
    "primitives": "sdfg_opt.ir.primitives",
    "settings": "sdfg_opt.settings",
}

for _name, _home in _HOMES.items():
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = importlib.import_module(_home)
