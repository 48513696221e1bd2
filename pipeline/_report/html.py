"""`report.html` and `summary.html`: one offline file each, without scripts."""

import functools
import os
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2

from trainprep._report import charts, formats, plots
from trainprep._report.changes import by_rule, rules_by_path
from trainprep._report.coordinates import Coordinates
from trainprep._report.cost import cost_lines
from trainprep._report.depth import Depth
from trainprep._report.fit import Fit
from trainprep._report.histograms import Histogram
from trainprep._report.importance import figures_of
from trainprep._report.layer_ranges import FACTORS
from trainprep._report.memory import memory_lines
from trainprep._report.overlay import overlays
from trainprep._report.step_overlay import StepOverlays
from trainprep._report.sweep import JobResult, Sweep
from trainprep._report.sweep_tables import shown_metrics
from trainprep._report.terminal import export_line, weights_line
from trainprep._run.advice import introduction, to_paste, with_new_fix
from trainprep._run.manifest import Manifest
from trainprep.core._errors import counted

_COLOURS = 10


def render_report(manifest: Manifest, recipe_yaml: str) -> str:
    """The page of one run, however it ended."""
    records = manifest.get("stages", [])
    touched = rules_by_path(records)
    depths = {
        record["name"]: Depth(record, f"s{index}", touched)
        for index, record in enumerate(records)
        if record.get("kind") == "verify" and record.get("details", {}).get("layers")
    }
    findings = [
        {**found, "stage": record["name"], "anchor": _anchor(depths.get(record["name"]), found)}
        for record in records
        for found in record.get("findings", [])
    ]
    of_fit = {"severity": "warning", "path": "the fit", "stage": manifest.get("mode")}
    for text in manifest.get("training", {}).get("warnings", []):
        findings.append({**of_fit, "check": "training", "message": text, "anchor": ""})
    findings.sort(key=lambda found: (found.get("severity") != "error", not found.get("failed")))
    for found in with_new_fix(findings):
        found["advice"] = introduction(found), to_paste(found, manifest.get("command"))
    return _render(
        "report.html",
        run=manifest,
        recipe=recipe_yaml,
        records=records,
        depths=list(depths.values()),
        findings=findings,
        fit=Fit(manifest),
        weights=weights_line(manifest),
        export=export_line(manifest),
        memory=memory_lines(manifest),
    )


def in_notebook(summary: str, page: str) -> str:
    """A run's summary, with its report in a frame, whose styles cannot reach the notebook."""
    # Without a base of its own, a link to a row would open the notebook in the frame.
    page = page.replace("<head>", '<head><base href="about:srcdoc">', 1)
    size = "width: 100%; height: 40em; border: 0"
    frame = f'<iframe sandbox title="report" style="{size}" srcdoc="{escape(page)}"></iframe>'
    return f"<pre>{escape(summary)}</pre><details><summary>Report</summary>{frame}</details>"


def render_summary(sweep: Sweep) -> str:
    """The page that compares a sweep's jobs. It holds one job's manifest in memory at a time."""
    colours, over_steps = _colours(sweep), StepOverlays(len(sweep.jobs), sweep.metric)

    def read(job: JobResult) -> tuple[int, Manifest]:
        manifest = job.manifest()
        style = f"j{job.number} c{colours[job.number]}{'' if job.status == 'passed' else ' broken'}"
        setting = " ".join(f"{key}={value}" for key, value in job.values.items())
        over_steps.add(manifest, style, f"job {job.number}, {job.status}: {setting}")
        return job.number, manifest

    along_depth = overlays(map(read, sweep.jobs), len(sweep.jobs))
    return _render(
        "summary.html",
        sweep=sweep,
        overlays=along_depth,
        over_steps=over_steps.plots(),
        left_out=over_steps.left_out,
        leading=shown_metrics(sweep),
        colours=colours,
        link=functools.partial(_link, sweep),
    )


def _anchor(depth: Depth | None, found: dict[str, Any]) -> str:
    rows = [row for row in depth.rows_of(found) if row.anchor in depth.listed] if depth else []
    return rows[0].anchor if rows else ""


def _colours(sweep: Sweep) -> dict[int, int]:
    """A colour for each job. Repeats of one setting share theirs, unless there is no other."""
    repeats = sweep.objective.over if sweep.objective else ["seed"]
    keys = [key for key in sweep.keys if key not in repeats] or sweep.keys
    settings: dict[tuple[str | None, ...], int] = {}
    return {
        job.number: settings.setdefault(tuple(map(job.values.get, keys)), len(settings)) % _COLOURS
        for job in sweep.jobs
    }


def _link(sweep: Sweep, job: JobResult) -> str:
    """The job's report, relative to the summary so that the folder can move; empty without one."""
    report = job.directory / "report.html"
    if not report.is_file():
        return ""
    return quote(os.fsencode(Path(os.path.relpath(report, sweep.directory)).as_posix()))


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        number=formats.number,
        share=formats.share,
        text=formats.text,
        folded=formats.folded,
        counted=counted,
        by_rule=by_rule,
        histogram=Histogram,
        cost_lines=cost_lines,
        figures=figures_of,
        coordinates=Coordinates,
    )
    environment.globals.update(frame=charts, area=plots, factors=FACTORS)
    return environment


def compile_templates() -> None:
    """Once in the process that a sweep's jobs are forked from, so that they need not."""
    for name in _environment().list_templates():
        _environment().get_template(name)


def _render(template: str, **values: Any) -> str:
    page = _environment().get_template(template).render(values)
    # File names that are not UTF-8 arrive with surrogates, which no file could hold.
    return page.encode(errors="backslashreplace").decode()
