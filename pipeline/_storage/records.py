"""Writing a run's recipe, manifest and report. It needs no torch: a wrong recipe has them too."""

import json
from typing import Any

from omegaconf import OmegaConf

from trainprep._run.manifest import Manifest
from trainprep._storage.atomic import write_text
from trainprep._storage.claim import Claim
from trainprep._storage.contents import MANIFEST, RECIPE, REPORT


def manifest_text(manifest: Manifest) -> str:
    return json.dumps(manifest, indent=1, allow_nan=False, ensure_ascii=False) + "\n"


def save_records(claim: Claim, manifest: Manifest, recipe: dict[str, Any] | None) -> None:
    """Write the recipe, the manifest and the report, whether the run passed or not."""
    from trainprep._report.html import render_report

    recipe_yaml = "" if recipe is None else OmegaConf.to_yaml(recipe)
    if recipe is not None:
        write_text(claim.path_for(RECIPE), recipe_yaml)
    manifest["folder"] = claim.summary(MANIFEST, REPORT)
    write_text(claim.directory / MANIFEST, manifest_text(manifest))
    claim.end()
    write_text(claim.directory / REPORT, render_report(manifest, recipe_yaml))
