"""Parameters that a stage draws once a mup stage has scaled the model."""

from trainprep._protocol import Finding, finding
from trainprep._run.manifest import Record
from trainprep.core._errors import listing


def scaled_by(records: list[Record]) -> str | None:
    """The name of the last mup stage whose model is not at its base width."""
    mups = (record for record in reversed(records) if record["kind"] == "mup")
    return next((r["name"] for r in mups if any(c["rule"] != "fixed" for c in r["changes"])), None)


def unscaled(stage: str, drawn: list[str], earlier: list[Record]) -> list[Finding]:
    """One that takes an old one's path gets its rate, so that no optimizer would show it."""
    if not drawn or (mup := scaled_by(earlier)) is None:
        return []
    text = f"{mup} ran earlier, so it has not scaled {listing(drawn, 3)}."
    return [finding("mup_order", "warning", drawn[0], f"{text} Give {mup} `after: {stage}`.")]
