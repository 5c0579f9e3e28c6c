"""`ocljax run`, `sweep` and `cost`."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from ocljax.cli import options
from ocljax.cli.terminal import progress_bars, show, show_json, stdout_kept_clean, warn

if TYPE_CHECKING:
    from ocljax.results.sweep import Sweep
    from ocljax.runner.progress import Callback, Progress


@contextlib.contextmanager
def _working(
    tensorboard: str | None, distributed: bool, *addresses: Any
) -> Iterator["Callback | None"]:
    """Join any other hosts, and give the callback for the progress bars and TensorBoard."""
    from ocljax.runner import hosts

    with contextlib.ExitStack() as stack:
        stack.enter_context(stdout_kept_clean())
        if distributed or any(address is not None for address in addresses):
            hosts.join_hosts(*addresses)
        callbacks = [stack.enter_context(progress_bars())] if hosts.is_leader() else []
        if tensorboard and hosts.is_leader():
            from ocljax.report.tensorboard import tensorboard_logger

            callbacks.append(stack.enter_context(tensorboard_logger(tensorboard)))
        listeners = [callback for callback in callbacks if callback]

        def tell_all(progress: "Progress") -> None:
            for listener in listeners:
                listener(progress)

        yield tell_all if listeners else None
    if not hosts.is_leader():
        raise typer.Exit


def run(
    config: options.Config,
    overrides: options.Overrides = None,
    out: options.Out = None,
    as_json: options.Json = False,
    tensorboard: options.TensorBoard = None,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
) -> None:
    """Run one config."""
    from ocljax.config.overrides import parse_overrides
    from ocljax.report.text import run_summary
    from ocljax.runner.sweep import run as run_config

    changes = parse_overrides(overrides or [])
    with _working(tensorboard, distributed, coordinator, processes, process_id) as callback:
        result = run_config(config, changes, out=out, callback=callback)
    if as_json:
        show_json(result.to_dict())
    else:
        show(run_summary(result))
    warn(result.notes)


def sweep(
    config: options.Config,
    overrides: options.Overrides = None,
    out: options.Out = None,
    as_json: options.Json = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the runs and their cost, and stop.")
    ] = False,
    tensorboard: options.TensorBoard = None,
    distributed: options.Distributed = False,
    coordinator: options.Coordinator = None,
    processes: options.Processes = None,
    process_id: options.ProcessId = None,
) -> None:
    """Run every member of a config's grid."""
    from ocljax.config.overrides import parse_overrides
    from ocljax.report.text import dry_run_summary
    from ocljax.runner import estimates
    from ocljax.runner import sweep as sweeps

    changes = parse_overrides(overrides or [])
    with _working(tensorboard, distributed, coordinator, processes, process_id) as callback:
        if dry_run:
            planned = estimates.dry_run(config, changes)
        else:
            result = sweeps.sweep(config, changes, out=out, callback=callback)
    if dry_run:
        return show_json(planned) if as_json else show(dry_run_summary(planned))
    whole = result
    if out:
        from ocljax.report.html import write_report
        from ocljax.results.sweep import load_result

        whole = cast("Sweep", load_result(out))
        write_report(out, whole)
    if as_json:
        show_json(result.to_dict())
    else:
        _show_sweep(whole)
        earlier = len(whole.runs) - len(result.runs)
        show(
            f"Finished {len(result.runs)} runs in {result.seconds['total']:.1f} s."
            + f" The folder holds {earlier} more, from earlier sweeps." * (earlier > 0),
            f"See {out}/report.html." if out else "Add --out DIR to keep the results and a report.",
        )
    warn(note for run in result.runs if run.status == "ok" for note in run.notes)


def _show_sweep(result: "Sweep") -> None:
    from ocljax.report.comparison import comparisons
    from ocljax.report.findings import findings
    from ocljax.report.text import leaderboard_table
    from ocljax.results.leaderboard import leaderboard

    for comparison in comparisons(result):
        show(leaderboard_table(comparison.standings), "", *findings(comparison), "")
    is_tuned = len({run.name for run in result.runs}) < len(leaderboard(result.runs))
    if is_tuned and result.select_on is None and not result.runs[0].by_task:
        show("Tuning on the whole stream flatters the winner. select_on=0.3 tunes on its start.")


def cost(
    config: options.Config, overrides: options.Overrides = None, as_json: options.Json = False
) -> None:
    """Measure a method's training FLOPs, and its complexity relative to ER."""
    from ocljax.config.overrides import parse_overrides
    from ocljax.runner.estimates import cost as measure

    with stdout_kept_clean():
        found = measure(config, parse_overrides(overrides or []))
    if as_json:
        return show_json(found)
    published = found["published"] and Fraction(found["published"]).limit_denominator(1000)
    show(
        f"{found['name']} on {found['model']}, for a batch of {found['batch_size']}:",
        f"  training FLOPs        {found['flops']:,} (ER: {found['er_flops']:,})",
        f"  measured complexity   {found['complexity']:.3f}, which runs as {found['rounded']}",
        f"  published complexity  {published or 'none'}",
    )
