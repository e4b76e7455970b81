"""DaCe's import and configuration, and the small places where we steer around it.

The larger ones are `autodiff_engine`, `generated_code` and `echoes`. `tests/dace_bridge/test_workarounds.py` says when
a workaround can go.
"""

import contextlib
import functools
import importlib
import sys
import uuid
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sympy

# Importing DaCe in a notebook first tries to load its viewer from the internet. We show the bundled one instead.
with contextlib.ExitStack() as _importing:
    _shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    _hiding_the_notebook = _shell is not None and "dace" not in sys.modules
    if _hiding_the_notebook:
        from unittest import mock

        _importing.enter_context(mock.patch("builtins.get_ipython", lambda: None, create=True))
    import dace
    import dace.codegen.codegen
    import dace.frontend.operations
    import dace.jupyter
    import dace.transformation.dataflow

_CONFIGURATION = {
    # Otherwise every new node walks the Python stack.
    ("compiler", "lineinfo"): "none",
    # Otherwise the first transformation copies the whole graph into it.
    ("store_history",): False,
    # Otherwise an exception while matching a pattern is printed and taken for "no match".
    ("optimizer", "match_exception"): True,
    ("compiler", "cuda", "backend"): "cuda",
    ("compiler", "cuda", "max_concurrent_streams"): -1,
    ("debugprint",): False,
    ("progress",): False,
}


@contextlib.contextmanager
def configured() -> Iterator[None]:
    """Apply our settings of DaCe for a while. They belong to the thread, and autograd's threads build too."""
    with contextlib.ExitStack() as stack:
        for path, value in _CONFIGURATION.items():
            stack.enter_context(dace.config.set_temporary(*path, value=value))
        yield


def warn_of_hook(message: str, name: str = "") -> None:
    """Say that something which a hook has done does not take effect, or costs speed."""
    warnings.warn(
        f"After {f'the hook {name!r}' if name else 'one of your hooks'}: {message}", UserWarning, stacklevel=2
    )


def _unless_vectorized(can_be_applied: Any) -> Any:
    """Make DaCe's `Vectorization` refuse a map with our `lanes`. It would know one only by its step, which is 1."""

    @functools.wraps(can_be_applied)
    def check(self: Any, graph: Any, *args: Any, **kwargs: Any) -> bool:
        tasklets = (node for node in graph.successors(self.map_entry) if isinstance(node, dace.nodes.Tasklet))
        is_vectorized = any(node.code.as_string.startswith("lanes(") for node in tasklets)
        return not is_vectorized and can_be_applied(self, graph, *args, **kwargs)

    return check


_Vectorization = dace.transformation.dataflow.Vectorization
_Vectorization.can_be_applied = _unless_vectorized(_Vectorization.can_be_applied)


def autodiff() -> Any:
    """Import DaCe's autodiff engine, which takes a second."""
    return importlib.import_module("dace.autodiff")


def _save_unless_dump(sdfg: Any, filename: str, *args: Any, **kwargs: Any) -> Any:
    return None if Path(filename).parts[0] == "_dacegraphs" else dace.SDFG.save(sdfg, filename, *args, **kwargs)


def _validate_clipped(sdfg: Any, *args: Any, **kwargs: Any) -> None:
    """Cut the memlets outside maps down to their arrays, and validate. DaCe propagates a last tile as a whole one."""
    for edge, state in sdfg.all_edges_recursive():
        is_outside = isinstance(edge.src, dace.nodes.ExitNode) or isinstance(edge.dst, dace.nodes.EntryNode)
        if is_outside and edge.data.data in state.sdfg.arrays and edge.data.subset is not None:
            subset, shape = edge.data.subset, state.sdfg.arrays[edge.data.data].shape
            for dimension, (last, extent) in enumerate(zip(subset.max_element(), shape, strict=False)):
                if sympy.sympify(last >= extent) is sympy.true and subset[dimension][0] != subset[dimension][1]:
                    subset[dimension] = (subset[dimension][0], extent - 1, subset[dimension][2])
    dace.SDFG.validate(sdfg, *args, **kwargs)


@contextlib.contextmanager
def lent_to_a_hook(*sdfgs: Any) -> Iterator[None]:
    """Keep the validation of these graphs from failing on DaCe's own estimates, and from saving them under
    `_dacegraphs` in the working directory if it does fail.
    """
    for sdfg in sdfgs:
        sdfg.save = functools.partial(_save_unless_dump, sdfg)
        sdfg.validate = functools.partial(_validate_clipped, sdfg)
    try:
        yield
    finally:
        for sdfg in sdfgs:
            del sdfg.save, sdfg.validate


@contextlib.contextmanager
def scopes_looked_up_once(sdfg: Any) -> Iterator[None]:
    """While nothing edits the graph, find a node's scope in constant time. DaCe copies its whole table for each."""
    with contextlib.ExitStack() as stack:
        for state in sdfg.states():
            for name in ("scope_dict", "scope_children"):
                vars(state)[name] = functools.cache(getattr(state, name))
                stack.callback(vars(state).pop, name)
        yield


EMPTY = "empty"
"""A symbol that is always 0. With a fixed size of 0, DaCe finds an access out of bounds that never happens."""


def _compare_typed_constants(self: Any, other: Any) -> int:
    """Order equal numbers by the names of their types.

    SymPy sorts the terms of each sum and product. It would compare the types themselves and raise TypeError, in any
    pass of DaCe that infers the type of a bound in which a number occurs twice.
    """
    if isinstance(other, dace.symbolic.TypedConstant) and self.value == other.value:
        return (self.dtype.ctype > other.dtype.ctype) - (self.dtype.ctype < other.dtype.ctype)
    return sympy.Basic.compare(self, other)


dace.symbolic.TypedConstant.compare = _compare_typed_constants


def count_in_64_bits(sdfg: Any) -> None:
    """Give every map's counters 64 bits. With fixed bounds DaCe infers `int`, so offsets from 2**31 on overflow."""
    for node, _ in sdfg.all_nodes_recursive():
        if isinstance(node, dace.nodes.MapEntry):
            node.new_symbols = lambda *_, names=node.map.params: dict.fromkeys(names, dace.int64)


_viewer_shown = False


def draw(sdfg: dace.SDFG) -> str:
    """The graph as HTML that needs no network. In a notebook only the first drawing holds the 7 MB viewer."""
    global _viewer_shown
    script = ""
    if not (_viewer_shown and dace.jupyter.isnotebook()):
        viewer = Path(dace.__file__).parent / "viewer" / "webclient" / "dist" / "sdfv_jupyter.js"
        script = f"<script>{viewer.read_text(encoding='utf-8')}</script>"
        _viewer_shown = True
    graph = dace.serialize.dumps(dace.serialize.dumps(sdfg.to_json())).replace("</", "<\\/")
    element = f"sdfg_{uuid.uuid4().hex}"
    # The viewer drops its labels when zoomed far out, and the font of its toolbar is not part of the script.
    height = min(max(40 * sum(state.number_of_nodes() for state in sdfg.states()), 400), 1200)
    return f"""{script}
<style>.sdfv .button-bar {{ display: none }}</style>
<div class="sdfv"><div id="{element}" style="position: relative; height: {height}px; overflow: hidden"></div></div>
<script>
new SDFGRenderer(checkCompatLoad(parse_sdfg({graph})), document.getElementById("{element}"),
                 undefined, null, null, false, null, null);
</script>"""


if _hiding_the_notebook:
    # DaCe's own drawing would count on the viewer that its import did not load.
    dace.SDFG._repr_html_ = draw
