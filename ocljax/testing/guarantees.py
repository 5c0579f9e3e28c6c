"""What every method must hold to. Each check takes a `Bench` and raises an `AssertionError`."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import numpy as np
import optax

from ocljax.core.errors import InputError
from ocljax.core.method import Method
from ocljax.core.model import Model
from ocljax.core.rows import PyTree
from ocljax.core.stream import Parts, Stream
from ocljax.testing.bench import COMPLEXITY, LABEL_DELAY, WINDOW, Bench, Trace
from ocljax.testing.probe import BATCH_SIZE


def _same(a: PyTree, b: PyTree, tolerance: float = 0) -> bool:
    a, b = (jax.tree.leaves(optax.tree.unwrap_random_key_data(tree)) for tree in (a, b))
    return all(np.allclose(x, y, tolerance, tolerance) for x, y in zip(a, b, strict=True))


def _same_outcome(a: Trace, b: Trace, tolerance: float = 0) -> bool:
    return _same((a.predicted, a.served), (b.predicted, b.served), tolerance)


def _quietly(bench: Bench, *stream: Stream, **options: Any) -> Trace:
    return bench.run(*stream, events=False, **options)


def _require(holds: Any, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)


def _with_rows(stream: Stream, **arrays: Any) -> Stream:
    return dataclasses.replace(stream, store=dataclasses.replace(stream.store, **arrays))


def _altered(stream: Stream, labels: np.ndarray, inputs: np.ndarray) -> Stream:
    y, sources = stream.store.y.copy(), np.arange(len(stream.store.y))
    sources[inputs] = np.arange(len(inputs))
    x = jax.tree.map(lambda x: x[sources], stream.store.x)
    y[labels] = (
        y[labels] + 3 if stream.task.is_regression else (y[labels] + 1) % stream.task.outputs
    )
    return _with_rows(stream, x=x, y=y)


def _parts(parts: Parts) -> list[np.ndarray]:
    return np.split(parts.ids, parts.offsets[1:])[:-1]


def no_peeking(bench: Bench) -> None:
    """Labels that are not revealed yet, and later rows, change no earlier prediction."""
    trace, stream = bench.trace, bench.stream
    feedback, periods = trace.state.feedback, _parts(stream.train)
    shown = [
        feedback.ids[: feedback.revealed_offsets[-1]],
        periods[0],
        _parts(stream.regression)[0],
    ]
    hidden = np.setdiff1d(np.arange(len(stream.store.y)), np.concatenate(shown))
    blinded = _quietly(bench, _altered(stream, hidden, hidden[:0]))
    _require(_same_outcome(trace, blinded), "A label that was never revealed changed the model.")

    if bench.by_period:
        labelled, predicted = len(periods[1]), len(periods[1]) + len(periods[2])
    else:
        labelled, predicted = 6 * BATCH_SIZE, (7 + LABEL_DELAY) * BATCH_SIZE
    other = _quietly(bench, _altered(stream, trace.scored[labelled:], trace.scored[predicted:]))
    _require(
        _same(trace.predicted[:predicted], other.predicted[:predicted]),
        "A later row changed an earlier prediction.",
    )


def looking_changes_nothing(bench: Bench) -> None:
    """Scoring more often changes nothing, and a virtual step leaves no state behind."""
    _require(
        _same(bench.trace.state.learning, _quietly(bench, stepwise=True).state.learning),
        "Stopping to score after every step changed the final state.",
    )
    updates = bench.trace.updates
    if "optimiser" in bench.leaks:
        before, after = (
            optax.tree.get(s.opt_state, "count") for s in (updates[0].before, updates[0].after)
        )
        raise AssertionError(
            f"An update kept {after - before} optimiser steps, but dropped the weights of one."
        )
    _require(
        "statistics" not in bench.leaks,
        "An update kept the statistics of a step whose weights it dropped.",
    )
    left = [bench.weights.stats, *(event.after.weights.stats for event in updates)]
    found = [*(event.before for event in updates), bench.trace.state.learning.train]
    unmoved = _same(left, [state.weights.stats for state in found])
    _require(unmoved, "Something besides updates moved the statistics.")


def padding_is_invisible(bench: Bench) -> None:
    """The values in padding rows affect nothing, and each real row is scored exactly once."""
    trace, soiled = bench.trace, _quietly(bench, garbage=37.0)
    _require(
        _same_outcome(trace, soiled) and _same(trace.state.learning, soiled.state.learning),
        "Padding reached a loss or a statistic. Weigh rows by batch.mask, as batch.mean does.",
    )
    stream_rows = np.concatenate(_parts(bench.stream.train)[1:])
    _require(np.array_equal(trace.scored, stream_rows), "A row was not scored exactly once.")
    if not bench.by_period and trace.updates:
        (incoming,) = (n for n, draw in bench.method.draws.items() if draw == bench.method.epoch)
        trained = {row for event in trace.updates for row in event.ids(incoming)}
        _require(set(trace.state.memory.ids) <= trained, "The memory holds an untrained row.")


def budget_is_kept(bench: Bench) -> None:
    """The number of updates is exactly what the method's epochs, or steps, call for."""
    trace, method = bench.run(alpha=1.0), bench.method
    sizes = [len(ids) for ids in _parts(bench.stream.train)]
    expected = 0
    if not bench.by_period:
        labelled_batches = math.ceil(sum(sizes[1:]) / BATCH_SIZE) - LABEL_DELAY
        expected = math.floor(math.ceil(labelled_batches / Fraction(COMPLEXITY)) * method.steps)
    for t in range(1, len(sizes)) if bench.by_period and method.steps else ():
        pools = {
            "new": sizes[t],
            "unlabelled": 0,
            "recent": sum(sizes[max(t - WINDOW, 0) : t]),
            "newest": sizes[t],
            "pending": 0,
            "past": sum(sizes[:t]),
            "regression": len(_parts(bench.stream.regression)[0]),
        }
        rows = sum(pools["new" if method.epoch.balanced else part] for part in method.epoch.parts)
        steps = math.ceil(rows / BATCH_SIZE)
        covering = math.ceil(method.epoch.cover * math.ceil(sizes[t] / BATCH_SIZE))
        expected += int(method.epochs) * min(steps, max(method.epoch.max_steps or steps, covering))
    made, counted = len(trace.updates), trace.state.learning.updates
    _require(made == counted == expected, f"{made} updates ({counted} counted), not {expected}.")


def empty_is_fine(bench: Bench) -> None:
    """No labels, no regression set, one class or a constant input: the weights stay finite."""
    stream, store = bench.stream, bench.stream.store
    no_regression_set = Parts(stream.regression.ids, 0 * stream.regression.offsets)
    without_period_1 = ~np.isin(np.arange(len(store.y)), _parts(stream.train)[1])
    cases = {
        "no labels revealed": _quietly(bench, alpha=0.0),
        "no unlabelled rows": _quietly(bench, alpha=1.0),
        "a period without targets": _quietly(bench, _with_rows(stream, known=without_period_1)),
        "no regression set": _quietly(
            bench, dataclasses.replace(stream, regression=no_regression_set)
        ),
        "a constant target": _quietly(bench, _with_rows(stream, y=0 * store.y)),
        "constant inputs": _quietly(
            bench, _with_rows(stream, x=jax.tree.map(np.zeros_like, store.x))
        ),
        "a class that appears late": bench.trace,
    }
    for case, trace in cases.items():
        finite = all(np.isfinite(x).all() for x in jax.tree.leaves((trace.served, trace.predicted)))
        _require(finite and trace.state.learning.diverged_at < 0, f"The run diverged with {case}.")


def compiles_once(bench: Bench) -> None:
    """Periods of different sizes share a program, and a longer stream is traced no more often."""
    before = bench.traces
    _quietly(bench, seed=1, alpha=0.5)
    _require(before >= 1 and bench.traces == before, "A second run was traced again.")
    short, long = bench.first_update_traces, bench.update_traces_on(bench.repeated(5))
    _require(short == long, f"update was traced {short} times, but {long} on a longer stream.")


def seed_decides(bench: Bench) -> None:
    """The same seed gives the same bits, and another seed reveals other rows."""
    _require(_same(bench.trace.state, _quietly(bench).state), "The same seed gave another result.")
    other = _quietly(bench, seed=1)
    _require(
        not _same(bench.trace.state.feedback, other.state.feedback),
        "Another seed revealed the same rows.",
    )


GUARANTEES: dict[str, Callable[[Bench], None]] = {
    check.__name__: check
    for check in (
        no_peeking,
        looking_changes_nothing,
        padding_is_invisible,
        budget_is_kept,
        empty_is_fine,
        compiles_once,
        seed_decides,
    )
}


def check_method(
    factory: Callable[..., Method],
    /,
    *,
    model: Model | None = None,
    stream: Stream | None = None,
    **settings: Any,
) -> list[Bench]:
    """Hold `factory(**settings)` to every guarantee, under each protocol and task it accepts.

    >>> import ocljax
    >>> [type(bench).__name__ for bench in check_method(ocljax.fbo)][0]
    'Bench'

    Args:
        factory: A function that returns a `Method`.
        model: Your own model, instead of the tiny default network. It needs a `stream`.
        stream: Your own stream, from which 91 rows are taken instead of synthetic ones.
        settings: Keyword arguments for `factory`.
    """
    benches, refusals = [], []
    tasks = ("classification", "regression") if stream is None else (None,)
    setups: Any = itertools.product(("pds", "realtime"), tasks)
    for protocol, task in setups:
        try:
            benches.append(Bench(factory, protocol, task, model=model, stream=stream, **settings))
        except InputError as refusal:
            refusals.append(refusal)
    if not benches:
        raise refusals[0]
    for bench in benches:
        for name, check in GUARANTEES.items():
            try:
                check(bench)
            except AssertionError as failure:
                where = f"{name}, under {bench.protocol} on a {bench.task}"
                raise AssertionError(f"{where}: {failure}") from None
    return benches


def check_strength(bench: Bench, setting: str, base: Bench) -> None:
    """Check that the method equals `base` when `setting` is 0, and differs at the bench's value.

    >>> import ocljax
    >>> check_strength(Bench(ocljax.l2reg, epochs=1, lbd=1.0), "lbd", Bench(ocljax.nbo, epochs=1))

    Args:
        bench: The method under test.
        setting: The name of a traced setting.
        base: The method that it should become.
    """
    _require(
        _same_outcome(_quietly(bench, settings={setting: 0.0}), base.trace, 1e-5),
        f"With {setting}=0, the method differs from its base.",
    )
    _require(not _same_outcome(bench.trace, base.trace, 1e-5), f"{setting} changes nothing.")
