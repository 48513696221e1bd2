"""The training groups of conf/ are run. The recipes of examples/ run in test_install.py."""

import json

import pytest

from trainprep._cli import main
from trainprep._cli.arguments import packaged_groups

pytestmark = pytest.mark.slow

# The other groups have tests of their own: models in test_build, presets in their stage's tests.
FITS = {
    "task=classification": ["model=example", "data=images"],
    "task=regression": ["model=example", "data=images", "model.num_classes=1"],
    "task=causal_lm": ["model=gpt2_tiny", "data=tokens"],
    "data=digits": [
        "model=example",
        "+model.in_channels=1",
        "data.flat=false",
        "task=classification",
    ],
    "data=none": ["model=example", "mode=prep"],
    "task=none": ["model=example", "mode=prep"],
}
FITS |= {
    "data=images": ["model=example", "task=classification"],
    "data=tokens": ["model=gpt2_tiny", "task=causal_lm"],
}
CHOICES = [
    f"{group}={name}"
    for group in ("data", "task", "optimizer", "scheduler")
    for name in packaged_groups()[group]
]


@pytest.mark.parametrize("choice", [*CHOICES, "trainer=cpu"])
def test_each_training_group_runs(choice, tmp_path):
    (tmp_path / "fit.yaml").write_text("mode: fit\ntrainer: {max_steps: 2, limit_val_batches: 1}\n")
    others = FITS.get(choice, ["model=example", "data=images", "task=classification"])
    assert main([str(tmp_path / "fit.yaml"), choice, *others, f"hydra.run.dir={tmp_path}/run"]) == 0
    manifest = json.loads((tmp_path / "run/manifest.json").read_text())
    assert manifest.get("training", {}).get("steps") == (None if "mode=prep" in others else 2)
