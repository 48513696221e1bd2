"""`report.html` and `summary.html`."""

import html
from typing import Any


def render_report(manifest: dict[str, Any], recipe_yaml: str) -> str:
    return f"<!doctype html><h1>{html.escape(manifest['status'])}</h1>"


def render_summary(sweep: Any) -> str:
    return f"<!doctype html><pre>{html.escape(repr(sweep))}</pre>"
