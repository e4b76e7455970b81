"""A report as one HTML page. Its script draws everything from JSON, and never takes a string for markup."""

import collections
import html
import importlib.resources
import json
import string
from collections.abc import Callable, Sequence
from typing import Any

from sdfg_opt.tools.explanation.records import (
    Kernel,
    LaunchCounts,
    ReportData,
    Sources,
    alike,
    alike_kernels,
    alike_saved,
    representative,
)
from sdfg_opt.tools.explanation.text import counts_text, listed, short_line, to_text


def _asset(name: str) -> str:
    return importlib.resources.files(__package__).joinpath(name).read_text(encoding="utf-8")


def _sources(sources: Sources) -> list[tuple[str, str, str]]:
    return [(short_line(line), line, listed(names)) for line, names in sources.items()]


def _largest_first(kernel: Kernel) -> list[LaunchCounts]:
    return sorted(kernel.counts, key=lambda launch: -launch.blocks)


def _kernels(kernels: Sequence[Kernel], number: Callable[[str], int]) -> list[dict[str, Any]]:
    return [
        {
            "ids": [each.id for each in group],
            "name": group[0].name,
            "title": representative(group).title,
            "modules": representative(group).modules,
            "floor": group[0].floor,
            "floorShare": sum(each.floor_share for each in group) / len(group),
            "kind": group[0].kind,
            "operators": listed(group[0].operators),
            "sources": _sources(group[0].sources),
            "bytes": group[0].bytes_moved,
            "flops": group[0].flops,
            "seconds": sum(each.seconds for each in group),
            "launches": group[0].launches,
            "unfused": [(boundary.neighbour, boundary.reason) for boundary in group[0].unfused],
            "tiles": "\n".join(group[0].tiles),
            "counts": [line for launch in group[0].counts for line in counts_text(launch)],
            "registers": max((launch.registers for launch in group[0].counts), default=0),
            "sectorUse": next(
                (launch.accesses.sector_use for launch in _largest_first(group[0]) if launch.accesses), 0
            ),
            "code": number(group[0].code),
        }
        for group in alike_kernels(kernels)
    ]


def _data(facts: ReportData) -> dict[str, Any]:
    """The report as JSON data for the page's script.

    Graphs and code repeat themselves, so their strings are interned in one list.
    """
    strings: dict[str, int] = collections.defaultdict(lambda: len(strings))
    number = strings.__getitem__
    drawings = [
        {
            "module": drawing.module,
            "stage": drawing.stage,
            "direction": drawing.direction,
            "nodes": [
                [node.parents, *map(number, (node.name, node.kind, node.reads, node.writes, node.lines))]
                for node in drawing.nodes
            ],
        }
        for drawing in facts.drawings
    ]
    return {
        "name": facts.name,
        "device": facts.machine.name,
        "bandwidth": facts.machine.bandwidth,
        "peak": facts.machine.peak_flops,
        "forward": _kernels(facts.forward_kernels, number),
        "backward": _kernels(facts.backward_kernels, number),
        "savedBytes": facts.saved_bytes,
        "saved": [vars(group[0]) | {"count": len(group)} for group in alike_saved(facts.saved)],
        "recomputed": [
            {"work": listed(group[0].work), "sources": _sources(group[0].sources), "count": len(group)}
            for group in alike(facts.recomputed, str)
        ],
        "fallbacks": facts.fallbacks,
        "unrolled": facts.unrolled,
        "stages": list(facts.stages.items()),
        "drawings": drawings,
        "strings": list(strings),
    }


def to_html(facts: ReportData) -> str:
    """Render the page. It is pure ASCII, so that it survives being written in any encoding."""
    page = string.Template(_asset("page.html")).substitute(
        title=html.escape(facts.name),
        text=html.escape(to_text(facts, 12)),
        style=_asset("page.css"),
        data=json.dumps(_data(facts), separators=(",", ":")).replace("<", "\\u003c"),
        script="\n".join(map(_asset, ("elements.js", "roofline.js", "graphs.js", "page.js"))),
    )
    return page.encode("ascii", "xmlcharrefreplace").decode()


def to_frame(facts: ReportData) -> str:
    """The page in an iframe, which isolates it from a notebook's own styles and scripts."""
    style = "width: 100%; height: 760px; border: 1px solid #8884; resize: vertical"
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(to_html(facts))}"></iframe>'
