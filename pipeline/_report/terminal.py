"""A run's summary on the terminal. Users' text goes in as `Text`, so it is never markup."""

import re
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from trainprep._report.cost import cost_lines
from trainprep._report.formats import folded, number
from trainprep._report.memory import memory_lines
from trainprep._run.advice import introduction, to_paste, with_new_fix
from trainprep._run.manifest import Manifest, Record
from trainprep.core._errors import counted, listing

STYLES = {"passed": "green", "failed": "red", "error": "red", "skipped": "dim", "warning": "yellow"}
_MAX_FINDINGS, _MAX_PLANNED = 5, 60
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console() -> Console:
    """Lines are left for the terminal to wrap, so that a path is never broken in a pipe."""
    return Console(soft_wrap=True, highlight=False, markup=False, emoji=False)


def say(*lines: Text) -> None:
    with console() as out:  # one write, which no other process's output breaks into
        for text in lines:
            out.print(text)


def printable(text: object) -> str:
    """Text with its control characters spelled out, so that it cannot drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], str(text))


def line(*parts: str | tuple[str, str]) -> Text:
    """A line from plain parts and (text, style) parts."""
    styled = ((part, "") if isinstance(part, str) else part for part in parts)
    return Text.assemble(*((printable(text), style) for text, style in styled))


def run_lines(manifest: Manifest, directory: Path | None = None) -> list[Text]:
    """The summary of a run whose stages have begun."""
    lines, width = [], max(len(record["name"]) for record in manifest["stages"])
    for record in manifest["stages"]:
        lines += stage_lines(record, width, planned=manifest["mode"] == "plan")
        lines += fix_lines(record["findings"], manifest.get("command"))
    return [*lines, *closing_lines(manifest, directory)]


def closing_lines(manifest: Manifest, directory: Path | None) -> list[Text]:
    """What follows the stages in a summary."""
    lines = []
    if manifest["parameters"]:
        lines.append(line(_parameters(manifest)))
    lines += [line("  " if at else "", text) for at, text in enumerate(memory_lines(manifest))]
    if manifest.get("training", {}).get("steps") or "error" not in manifest:
        lines += _training_lines(manifest.get("training", {}))
    if weights := weights_line(manifest):
        lines.append(line(weights))
    if manifest["metrics"]:
        lines.append(line("  ".join(f"{k} {number(v)}" for k, v in manifest["metrics"].items())))
    if export := export_line(manifest):
        lines.append(line(export))
    return [*lines, _verdict(manifest, directory)]


def show_earlier(directory: Path, folder: dict[str, Any]) -> None:
    if name := folder.get("earlier"):
        console().print(line(f"The earlier result is in {shown_path(directory / name)}"))


def show_spared(directory: Path) -> None:
    text = f"Nothing was written: {shown_path(directory)} holds an earlier result."
    console().print(line((text, "dim")))


def stage_lines(record: Record, width: int, planned: bool) -> list[Text]:
    status = "planned" if planned and record["status"] == "passed" else record["status"]
    seconds = "" if status == "skipped" else f"{record['seconds']:.2f} s"
    name = (record["name"].ljust(width), "bold")
    lines = [line(name, "  ", (f"{status:<8}", STYLES[record["status"]]), (seconds, "dim"))]
    by_rule: dict[str, dict[str, None]] = {}
    for change in record["changes"]:
        if change["rule"] is not None or not record["summary"]:
            label = "dropped" if "dropped" in change else str(change["rule"] or "changed")
            by_rule.setdefault(label, {})[change.get("path") or "(the model)"] = None
    for label, paths in by_rule.items():
        patterns = (pattern for pattern, _ in folded(paths))
        touched = listing(patterns, _MAX_PLANNED) if planned else listing(paths, 3)
        lines.append(line("  ", (f"{label}: ", "cyan"), touched))
    lines += [line("  ", text) for text in (*map(str, record["summary"]), *cost_lines(record))]
    for how, count in record.get("lost", {}).items():
        if count:
            lines.append(line(f"  {counted(count, 'loaded value')} {how}"))
    if record.get("unknown"):
        lines.append(line("  ", ("unknown: ", "yellow"), str(record["unknown"])))
    found = sorted(record["findings"], key=lambda each: each.get("severity") != "error")
    for each in found[:_MAX_FINDINGS]:
        severity, where = each.get("severity", "warning"), each.get("path")
        head = (f"{severity} [{each.get('check')}] ", STYLES.get(severity, ""))
        lines.append(
            line("  ", head, (f"{where}: " if where else "", "bold"), str(each.get("message")))
        )
    if len(found) > _MAX_FINDINGS:
        lines.append(line(f"  ... and {len(found) - _MAX_FINDINGS} more, in report.html"))
    return lines


def fix_lines(findings: list[dict[str, Any]], command: list[str] | None) -> list[Text]:
    """Each fix once, with what to paste on a line of its own."""
    lines = []
    for found in with_new_fix(findings):
        mended = dict.fromkeys(
            each["check"] for each in findings if each.get("fix") == found["fix"]
        )
        head = f"fix [{', '.join(mended)}] "
        lines.append(line("  ", (head, "green"), introduction(found)))
        lines.append(line("    ", (to_paste(found, command), "bold")))
    return lines


def _training_lines(training: dict[str, Any]) -> list[Text]:
    if "steps" not in training:
        return []
    length = f"{counted(training['steps'], 'step')} in {counted(training['epochs'], 'epoch')}"
    lines = [line(("fit", "bold"), f"  {length}")]
    for group in training.get("groups", []):
        options = ", ".join(f"{name} {number(v)}" for name, v in group["options"].items())
        size = counted(group["parameters"], "parameter")
        lines.append(line("  ", (f"{group['name']}: ", "cyan"), f"{size}; {options}".rstrip("; ")))
    warnings = training.get("warnings", [])
    return lines + [line("  ", ("warning ", "yellow"), str(text)) for text in warnings]


def weights_line(manifest: Manifest) -> str:
    """Which weights the run's metrics describe."""
    weights = manifest.get("weights")
    if not weights:
        return ""
    kinds = {"best": f"the best by {weights.get('metric')}", "prepared": "as prepared"}
    text = kinds.get(weights["kind"], f"the {weights['kind']}")
    if "epoch" in weights:
        text += f", from epoch {weights['epoch']:,}"
    if "step" in weights:
        text += f" (step {weights['step']:,})"
    return f"weights: {text}" + (f", in {weights['file']}" if "file" in weights else "")


def export_line(manifest: Manifest) -> str:
    folder = manifest.get("export", {}).get("format")
    return f"export: {folder}/, which was opened again and compared" if folder else ""


def _parameters(manifest: Manifest) -> str:
    counts = manifest["parameters"]
    return (
        f"{manifest['model']}: {counts['before']:,} parameters before, {counts['after']:,} after, "
        f"{counts['trainable']:,} trainable"
    )


def _verdict(manifest: Manifest, directory: Path | None) -> Text:
    status = manifest["status"]
    word = "PLANNED" if (status, manifest["mode"]) == ("passed", "plan") else status.upper()
    found = [each for record in manifest["stages"] for each in record["findings"]]
    warnings = sum(each.get("severity") == "warning" for each in found)
    warnings += len(manifest.get("training", {}).get("warnings", []))
    note = f" with {counted(warnings, 'warning')}" if warnings else ""
    place = "" if directory is None else f"  {shown_path(directory)}"
    return line((word, f"bold {STYLES[status]}"), note, (place, "dim"))


def shown_path(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
