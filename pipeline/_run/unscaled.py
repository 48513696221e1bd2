"""Parameters that a stage draws once a mup stage has scaled the model."""

from trainprep._protocol import Finding, finding
from trainprep._run.manifest import Record
from trainprep.core._errors import listing


def unscaled(stage: str, drawn: list[str], earlier: list[Record]) -> list[Finding]:
    """One that takes an old one's path gets its rate, so that no optimizer would show it."""
    mups = (record for record in earlier if record["kind"] == "mup")
    scaling = [r["name"] for r in mups if any(c["rule"] != "fixed" for c in r["changes"])]
    if not (drawn and scaling):
        return []
    message = (
        f"{scaling[-1]} ran earlier, so it has not scaled {listing(drawn, 3)}. "
        f"Give {scaling[-1]} `after: {stage}`."
    )
    return [finding("mup_order", "warning", drawn[0], message)]
