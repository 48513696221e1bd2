"""Large weights that training grew. The bounds on a gain are made for weights that were drawn."""

import re
import statistics
from collections import defaultdict

from trainprep._protocol import Context
from trainprep.core._construct.provenance import has_loaders_mark
from trainprep.core._families import in_family
from trainprep.core._walk import Node
from trainprep.stages._verify.findings import Fault
from trainprep.stages._verify.survey import Survey

_HIGHEST_GAIN = 150.0
# A weight may be so many times the median of those that have its place in the other blocks.
_ALIKE, _BLOCKS = 5.0, 3


def without_grown(faults: list[Fault], survey: Survey, context: Context) -> list[Fault]:
    """The faults, but for high gains of loaded tables, and of weights like their namesakes."""
    high = [f for f in faults if f.check == "gain" and 1 < (f.value or 0) <= _HIGHEST_GAIN]
    loaded = _loaded(survey, context) if high else []
    grown = _like_their_namesakes(survey, loaded)
    grown.update(n for n in loaded if any(in_family(by.value, "embedding") for by, _ in n.links))
    excused = {id(fault) for fault in high if fault.weights in grown}
    return [fault for fault in faults if id(fault) not in excused]


def _loaded(survey: Survey, context: Context) -> list[Node]:
    """A loader's mark stays on a tensor that a stage overwrites."""
    writers = (record for record in context.records if record["effect"] == "values")
    written = {change["path"] for record in writers for change in record["changes"]}
    marked = {node.path for node in survey.weights if has_loaders_mark(node.value)}
    paths = context.loaded | (marked - written)
    return [node for node in survey.weights if node.path in paths]


def _like_their_namesakes(survey: Survey, tensors: list[Node]) -> set[Node]:
    by_name: dict[str, list[Node]] = defaultdict(list)
    for node in tensors:
        by_name[re.sub(r"\d+", "", node.path, count=1)].append(node)
    found: set[Node] = set()
    for alike in (each for each in by_name.values() if len(each) >= _BLOCKS):
        most = _ALIKE * statistics.median(survey.weights[node].rms for node in alike)
        found.update(node for node in alike if survey.weights[node].rms <= most)
    return found
