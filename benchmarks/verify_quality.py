"""Verify's two counts: findings on healthy models, and planted faults that it names first."""

from collections import Counter
from collections.abc import Iterator

from benchmarks._harness import Row
from tests.faults import FAULTS, PRETRAINED, healthy, pretrained
from tests.zoo import ZOO

SEEDS = 4


def counts(work: str, records: list[dict]) -> Iterator[Row]:
    found = [each for record in records for each in record["findings"]]
    errors = sum(each["severity"] == "error" for each in found)
    checks = Counter(each["check"] for each in found if each["severity"] == "warning")
    yield Row(f"errors on {work}", errors, at_most=0)
    yield Row(f"warnings on {work}", checks.total(), detail=str(dict(checks) or ""))


def run() -> Iterator[Row]:
    records = [healthy(name, seed) for name in ZOO for seed in range(SEEDS)]
    yield from counts(f"{len(ZOO)} healthy models x {SEEDS} seeds", records)
    try:
        yield from counts("2 pretrained models", [pretrained(name) for name in PRETRAINED])
    except OSError as error:
        print(f"  The pretrained models were left out: {error}")
    missed = [str(fault) for fault in FAULTS if fault.first_finding() != fault.expected]
    work = f"planted faults named first, of {len(FAULTS)}"
    yield Row(work, len(FAULTS) - len(missed), at_least=len(FAULTS), detail=" ".join(missed))
