"""What a stage cost, in words."""

from trainprep._report.formats import finite, number
from trainprep._run.manifest import Record


def cost_lines(record: Record) -> list[str]:
    """The sizes that changed, unless the stage's own summary has them, and the loss."""
    metrics, lines = record.get("metrics") or {}, []
    said = {str(text).partition(":")[0] for text in record.get("summary") or ()}
    for name in ("parameters", "FLOPs"):
        before, after = (finite(metrics.get(name.lower() + end)) for end in ("_before", ""))
        if before and after is not None and before != after and name not in said:
            change = f"{after / before - 1:+.1%}"
            lines.append(f"{name}: {number(int(before))} -> {number(int(after))} ({change})")
    if losses := [number(metrics[key]) for key in ("loss_before", "loss_after") if key in metrics]:
        when = "" if len(losses) == 2 else " after" if "loss_after" in metrics else " before"
        random = number(metrics.get("loss_random"))
        scale = f" (a random model has {random})" if random else ""
        lines.append(f"loss{when}: {' -> '.join(losses)}{scale}")
    return lines
