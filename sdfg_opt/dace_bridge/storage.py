"""SDFGs as text, and back."""

import functools
import json
from typing import Any

# Reading a graph looks its library nodes up by class.
import sdfg_opt.dace_bridge.graph  # noqa: F401
from sdfg_opt.dace_bridge.restoring import step_by_elements
from sdfg_opt.dace_bridge.workarounds import configured, dace, draw, scopes_looked_up_once


def dumps(sdfg: Any) -> str:
    with scopes_looked_up_once(sdfg):
        return json.dumps(sdfg.to_json(hash=False))


def loads(text: str) -> Any:
    with configured():
        sdfg = dace.SDFG.from_json(json.loads(text))
    step_by_elements(sdfg)
    return sdfg


def drawable(sdfg: Any) -> Any:
    """The same SDFG, which now draws itself in a notebook without the network."""
    sdfg._repr_html_ = functools.partial(draw, sdfg)
    return sdfg
