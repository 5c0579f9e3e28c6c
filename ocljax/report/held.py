"""The warning for a live model whose latest batches were held back."""

from collections.abc import Mapping, Sequence
from typing import Any


def held_run(events: Sequence[Mapping[str, Any]]) -> str | None:
    """Describe the batches held back at the end of a history, with the reason and the remedy."""
    held: dict[int, Mapping[str, Any]] = {}
    for event in reversed(events):
        # Where labels come late, the rows go on being promoted while their labels are held.
        if event["status"] == "held_back":
            held.setdefault(event["batch"], event)
        elif event["labelled"] != 0:
            break
    if not held:
        return None
    last, numbers = next(iter(held.values())), ", ".join(map(str, sorted(held)))
    said = (
        f"The last {len(held)} batches ({numbers}) were"
        if len(held) > 1
        else f"Batch {numbers} was"
    )
    mend = "Send it again with a lower optimizer.lr or other method.epochs"
    if last["fault"] == "batch":
        mend = "Correct the source and send the files again"
    elif any(check["name"] == "regression" and not check["passed"] for check in last["checks"]):
        mend = "Train more gently or widen live.regression_tolerance"
    accept = (
        "" if last["diverged"] else f", or if the data is right, run `ocljax accept {min(held)}`"
    )
    reasons = " ".join(last["reasons"])
    return f"{said} held back, so the model is not learning. {reasons} {mend}{accept}."
