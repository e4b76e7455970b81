"""Runs ONNX's node tests on our kernels, and writes the operator table in the docs.

Run it from the repository's root, as `python -m scripts.onnx_node_tests`. It fails if a test gives a wrong value or
crashes. With `--record`, each verdict is stored as it comes, and a later run goes on with the tests that have not
passed.
"""

import argparse
import collections
import json
import re
import sys
from pathlib import Path

import onnx
import tqdm

from sdfg_opt.onnx_files.operators.registry import OPERATORS
from tests.onnx_files.node_cases import CRASHED, PASSED, RANDOM, REFUSED, WRONG, all_cases, is_plain, verdict

TABLE = Path(__file__).parent.parent / "docs" / "onnx_operators.md"


def subject(case, cases):
    """The operator under test. An expanded test has that operator's function body in its place."""
    original = cases.get(re.sub(r"_expanded(_ver\d+)?$", "", case.name), case)
    nodes = original.model.graph.node
    return next((node.op_type for node in nodes if node.op_type in ("If", "Loop", "Scan")), nodes[-1].op_type)


def reason(message):
    """Why a test was refused, without the node's name."""
    found = re.search(r"node that computes .*?'(?:\.\.\.)?: (.*)", message) or re.search(r"module: (.*?), at ", message)
    return found[1] if found else message.partition("\n")[0]


def table(cases, verdicts):
    plain = [case for case in cases.values() if is_plain(case)]
    totals = collections.Counter(verdicts[case.name][0] for case in plain)
    others = collections.Counter(verdicts[name][0] for name, case in cases.items() if not is_plain(case))
    by_operator = collections.defaultdict(list)
    for case in plain:
        by_operator[subject(case, cases)].append(verdicts[case.name])
    names = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    rows = []
    for name in sorted(OPERATORS.keys() & names, key=str.lower):
        outcomes = by_operator[name]
        notes = {
            reason(message) if outcome == REFUSED else outcome for outcome, message in outcomes if outcome != PASSED
        }
        passed = sum(outcome == PASSED for outcome, _ in outcomes)
        rows.append(
            f"| {name} | {f'{passed} of {len(outcomes)}' if outcomes else 'none'} | {'; '.join(sorted(notes))} |"
        )
    lacking = ", ".join(sorted(names - OPERATORS.keys(), key=str.lower))

    def counts(found):
        return " | ".join(
            f"{n:,}" for n in (found.total(), *(found[k] for k in (PASSED, REFUSED, RANDOM, WRONG, CRASHED)))
        )

    lines = [
        "# ONNX operators",
        "",
        f"`make onnx-tests` writes this page. It runs the node tests of onnx {onnx.__version__} through",
        "`sdfg_opt.onnx_backend` on the CPU, with ONNX's tolerances and no fallback. See [ONNX files](onnx.md).",
        "",
        "| Tests | All | Pass | Refused | Other random draws | Wrong | Crash |",
        "|---|---|---|---|---|---|---|",
        f"| Tensors of NumPy's numeric types, default domain | {counts(totals)} |",
        f"| The rest: bfloat16, narrower types, strings, sequences, other domains | {counts(others)} |",
        "",
        "## Operators with kernels",
        "",
        "The counts are of the first kind of test, with those that run an operator's function body.",
        "",
        "| Operator | Tests that pass | Why the others do not |",
        "|---|---|---|",
        *rows,
        "",
        "## Operators without",
        "",
        f"`from_onnx` runs these on ONNX Runtime, as it does all operators of other domains: {lacking}.",
    ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", help="run only the tests whose names match, even if they have passed")
    parser.add_argument("--record", type=Path, help="a file of verdicts, one to a line")
    arguments = parser.parse_args()
    cases, verdicts, record = all_cases(), {}, arguments.record
    if record and record.exists():
        verdicts = {name: rest for name, *rest in map(json.loads, record.read_text().splitlines())}
    if arguments.pattern:
        pending = [name for name in cases if re.search(arguments.pattern, name)]
    else:
        pending = [name for name in cases if verdicts.get(name, [None])[0] != PASSED]
    for name in tqdm.tqdm(pending, disable=None):
        verdicts[name] = verdict(cases[name])
        if record:
            with record.open("a") as file:
                print(json.dumps([name, *verdicts[name]]), file=file)
    failed = {name: rest for name, rest in verdicts.items() if rest[0] in (WRONG, CRASHED)}
    for name, (outcome, message) in failed.items():
        print(f"{name}: {outcome}: {message}\n")
    print(dict(collections.Counter(outcome for outcome, _ in verdicts.values())))
    if verdicts.keys() >= cases.keys():
        TABLE.write_text(table(cases, verdicts))
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
