"""A report as text."""

import re
import textwrap
from collections.abc import Iterator, Sequence

from tabulate import tabulate

from sdfg_opt.tools.explanation.records import (
    Kernel,
    LaunchCounts,
    ReportData,
    Sources,
    alike,
    alike_kernels,
    alike_saved,
    counted,
    representative,
)

_WIDTH = 120
_FEW_LINES = 5


def size_text(count: float) -> str:
    unit, name = next((pair for pair in ((1e9, "GB"), (1e6, "MB"), (1e3, "kB")) if count >= 0.9995 * pair[0]), (1, "B"))
    return f"{count / unit:.3g} {name}"


def time_text(seconds: float) -> str:
    unit, name = next((pair for pair in ((1, "s"), (1e-3, "ms")) if seconds >= 0.9995 * pair[0]), (1e-6, "us"))
    return f"{seconds / unit:.3g} {name}"


def short_line(location: str) -> str:
    """A source location without the folders of its file."""
    return re.sub(r"^.*?([^/\\]+?:\d+: )", r"\1", location)


def listed(names: Sequence[str]) -> str:
    return ", ".join(counted(names))


def _plural(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def _wrapped(text: str, indent: int) -> str:
    return textwrap.fill(text, _WIDTH, initial_indent=" " * indent, subsequent_indent=" " * (indent + 4))


def _sources(sources: Sources, is_brief: bool) -> Iterator[str]:
    shown = _FEW_LINES if is_brief and len(sources) > _FEW_LINES + 1 else len(sources)
    for line, names in list(sources.items())[:shown]:
        text = textwrap.shorten(short_line(line), 80, placeholder=" ...") if is_brief else short_line(line)
        yield _wrapped(f"{text}  ->  {listed(names)}" if line else listed(names), 6)
    if rest := list(sources.values())[shown:]:
        yield _wrapped(f"{len(rest)} more lines  ->  {listed([name for names in rest for name in names])}", 6)


def _rest(items: Sequence[object], limit: int | None) -> list[str]:
    return [f"  and {len(items) - limit} more"] if limit is not None and len(items) > limit else []


def counts_text(launch: LaunchCounts) -> list[str]:
    """A line about a launch's grid and resources, and one about its accesses."""
    grid = (
        f"{_plural(launch.blocks, 'block')} of {launch.threads} threads, {launch.registers} registers, "
        f"{size_text(launch.spilled_bytes)} spilled, {size_text(launch.shared_bytes)} of shared memory"
    )
    if (seen := launch.accesses) is None:
        return [grid, "accesses not counted, since a block fails on zeros or takes too long"][: 1 + bool(launch.blocks)]
    facts = [
        f"{size_text(seen.loaded_bytes)} loaded and {size_text(seen.stored_bytes)} stored",
        f"{seen.wide_share:.0%} in 128 bits",
        f"a request has {seen.active_threads:.1f} active threads and {seen.sectors_per_request:.1f} sectors",
        f"{seen.sector_use:.0%} used",
        _plural(seen.bank_conflicts, "bank conflict"),
    ]
    return [grid, ", ".join(facts + [_plural(seen.atomics, "atomic")] * bool(seen.atomics))]


def _kernel(group: Sequence[Kernel], total: float, is_brief: bool) -> Iterator[str]:
    kernel, seconds = representative(group), sum(each.seconds for each in group)
    facts = [kernel.kind, f"{size_text(kernel.bytes_moved)} moved"]
    if kernel.launches and total:
        share = sum(each.floor_share for each in group) / len(group)
        facts += [time_text(seconds / len(group)), f"{share:.0%} of the floor ({kernel.floor})"]
    facts += {0: ["runs only when the weights change"], 1: []}.get(kernel.launches, [f"{kernel.launches} launches"])
    times = f" and {len(group) - 1} like it" if len(group) > 1 else ""
    yield _wrapped(f"{kernel.id}{times}: {kernel.title}", 2)
    yield _wrapped(", ".join(facts) + (f"; {seconds / total:.0%} of the pass" if total else ""), 6)
    yield from (_wrapped(line, 6) for launch in kernel.counts for line in counts_text(launch))
    yield from _sources(kernel.sources, is_brief)
    yield from (f"      {line}" for line in kernel.tiles)
    for same in alike(kernel.unfused, lambda boundary: boundary.reason):
        yield _wrapped(f"not fused with {', '.join(each.neighbour for each in same)}: {same[0].reason}", 6)


def _pass(title: str, kernels: Sequence[Kernel], limit: int | None) -> Iterator[str]:
    total, moved = sum(kernel.seconds for kernel in kernels), sum(k.bytes_moved for k in kernels if k.launches)
    launches = sum(kernel.launches for kernel in kernels)
    cost = time_text(total) if total else f"{launches} launch{'' if launches == 1 else 'es'}"
    yield f"\n{title}: {_plural(len(kernels), 'kernel')}, {cost}, {size_text(moved)} moved"
    groups = alike_kernels(kernels)
    ranked = sorted(groups, key=lambda group: -sum(each.seconds if total else each.bytes_moved for each in group))
    slowest = {group[0].id for group in ranked[:limit]}
    for group in groups:
        yield from _kernel(group, total, limit is not None) if group[0].id in slowest else ()
    if rest := [kernel for group in groups if group[0].id not in slowest for kernel in group]:
        taken = f", {time_text(sum(kernel.seconds for kernel in rest))} in all" if total else ""
        yield f"  and {_plural(len(rest), 'faster kernel' if total else 'smaller kernel')}{taken}"


def _saving(facts: ReportData, limit: int | None) -> Iterator[str]:
    parameters = sum(tensor.kind == "parameter" for tensor in facts.saved)
    besides = f", besides {_plural(parameters, 'parameter')}" if parameters else ""
    yield f"\nSaved for the backward pass: {size_text(facts.saved_bytes)}{besides}"
    groups = alike_saved(facts.saved)
    for group in groups[:limit]:
        tensor, times = group[0], f"{len(group)} x " if len(group) > 1 else ""
        about = f"{tensor.kind}, from {tensor.kernel}" if tensor.kernel else tensor.kind
        yield _wrapped(f"{size_text(tensor.bytes * len(group))}: {times}{tensor.type}, {tensor.name} ({about})", 2)
    yield from _rest(groups, limit)
    yield f"\nRecomputed in the backward pass:{'' if facts.recomputed else ' nothing'}"
    repeats = alike(facts.recomputed, str)
    for same in repeats[:limit]:
        yield _wrapped(listed(same[0].work) + (f" (in {len(same)} places)" if len(same) > 1 else ""), 2)
        yield from _sources(same[0].sources, limit is not None)
    yield from _rest(repeats, limit)


def to_text(facts: ReportData, limit: int | None) -> str:
    lines = [f"{facts.name} on {facts.machine.name}"]
    if facts.machine.bandwidth:
        copy, product = size_text(facts.machine.bandwidth), f"{facts.machine.peak_flops / 1e9:.0f} GFLOP"
        lines += [f"A kernel's floor is the longer of a copy at {copy}/s and its arithmetic at {product}/s."]
    lines += _pass("Forward", facts.forward_kernels, limit)
    if facts.backward_kernels:
        lines += [*_pass("Backward", facts.backward_kernels, limit), *_saving(facts, limit)]
    lines += [f"\nFallbacks:{'' if facts.fallbacks else ' none'}"]
    lines += [textwrap.indent(fallback, "  ") for fallback in facts.fallbacks[:limit]] + _rest(facts.fallbacks, limit)
    if facts.unrolled:
        lines += ["\nUnrolled loops:", *(_wrapped(short_line(loop), 2) for loop in facts.unrolled[:limit])]
        lines += _rest(facts.unrolled, limit)
    if facts.stages:
        rows = [(stage, time_text(seconds)) for stage, seconds in facts.stages.items()]
        table = tabulate(rows, tablefmt="plain", colalign=("left", "right"), disable_numparse=True)
        lines += [f"\nCompiling: {time_text(sum(facts.stages.values()))}", textwrap.indent(table, "  ")]
    # A name must not be able to steer the terminal.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], "\n".join(lines))
