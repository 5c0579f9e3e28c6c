"""Counts in the text of a program that XLA has compiled for a GPU."""

import re
from collections import Counter
from typing import NamedTuple

_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all"}
_FREE |= {"opt-barrier", "add-dependency", "async-done"}
_COLLECTIVES = "all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter"


class Step(NamedTuple):
    """One turn of the loop over steps. The host waits at a conditional, and in a traced loop."""

    kernels: int
    waits: int
    is_static: bool


def _computations(text):
    """Each one's instructions, as pairs of an operation and its line."""
    found = {}
    for name, body in re.findall(r"^(ENTRY|%\S+) .*?\{\n(.*?)\n\}", text, re.MULTILINE | re.DOTALL):
        lines = [re.sub(r"/\*.*?\*/", "", line) for line in body.splitlines()]
        found[name] = [
            (m[1], m.string) for m in map(re.compile(r"[\]})] ([\w-]+)\(").search, lines) if m
        ]
    return found


def _trips(line):
    found = re.search(r'"known_trip_count":\{"n":"(\d+)"', line)
    return found and int(found[1])


def _counts(computations, name):
    """A static loop counts for every turn, a traced one once, and a conditional at its longest."""
    counts = Counter()
    for operation, line in computations[name]:
        called = re.findall(r"%[\w.-]+", re.split(r"\), (?=\w+=)", line, maxsplit=1)[-1])
        inner = [each for each in called if each in computations]
        if operation == "while":
            body = _counts(computations, re.search(r"body=(%[\w.-]+)", line)[1])
            counts.update({key: count * (_trips(line) or 1) for key, count in body.items()})
            counts["waits"] += not _trips(line)
        elif operation in ("conditional", "call"):
            counts.update(max((_counts(computations, each) for each in inner), key=Counter.total))
            counts["waits"] += operation == "conditional"
        elif operation not in _FREE:
            counts["kernels"] += 1
    return counts


def step_of(text, stride=None):
    """The loop over steps is the outermost with most work, or the one of `stride` turns in that."""
    computations, name = _computations(text), "ENTRY"

    def body_of(line):
        return re.search(r"body=(%[\w.-]+)", line)[1]

    for trips in (None, stride)[: 1 + bool(stride)]:
        loops = [line for op, line in computations[name] if op == "while" and _trips(line) == trips]
        loop = max(loops, key=lambda line: _counts(computations, body_of(line))["kernels"])
        name = body_of(loop)
    counts = _counts(computations, name)
    return Step(counts["kernels"], counts["waits"], bool(_trips(loop)))


def exchanges(text):
    return bool(re.search(rf" ({_COLLECTIVES})(-start)?\(", text))
