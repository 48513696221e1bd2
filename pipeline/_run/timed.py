"""Making the changes of setattr stages with `at`, and keeping the records true to them."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from torch import nn

from trainprep._recipe.targets import instantiate
from trainprep._run.history import Saved
from trainprep._run.manifest import Record
from trainprep.core._modes import guard_pins
from trainprep.core._timed import Timed, timetable
from trainprep.core._walk import Tree, unwrap
from trainprep.stages import stage_class


def timed_of(network: nn.Module, records: list[Record]) -> Iterator[tuple[Record, Timed]]:
    """The records of the stages with `at`, each with what the network holds for it."""
    table = timetable(unwrap(network))
    for record in records:
        if record["kind"] == "setattr" and (key := record.get("details", {}).get("key")) in table:
            yield record, table[key]


def written(network: nn.Module, timed: Timed, name: str) -> ExitStack:
    """Make the changes of the stage `name`, all or none. Closing the result takes them back."""
    stage: Any = stage_class("setattr")
    undo: ExitStack = stage.write_stored(network, timed.changes, instantiate, f"stages.{name}")
    return undo


def previewed(network: nn.Module, record: Record) -> AbstractContextManager[object]:
    """For a block, the network is as this stage will leave it, also if the stage has `at`."""
    for _, timed in timed_of(network, [record]):
        return written(network, timed, record["name"])
    return nullcontext()


def reach(network: nn.Module, timed: Timed, name: str, epoch: int, step: int) -> None:
    """Make the changes for good."""
    tree = Tree(network)
    order = sum(each.reached is not None for each in timetable(tree.root.value).values())
    trained = [node for node in tree.parameters if node.value.requires_grad]
    timed.undo = written(network, timed, name)
    timed.reached = {"epoch": epoch, "step": step, "order": order}
    frozen = [node for node in trained if not node.value.requires_grad]
    timed.froze = [node.path for node in frozen]
    for node in frozen:
        node.value.grad = None  # an optimizer steps whatever has a gradient, even of zeros
    guard_pins(tree)


def catch_up(network: nn.Module, saved: Saved, own: Iterable[Record] = ()) -> list[Timed]:
    """Put the network where `saved` was, before its weights are restored.

    A network that has come further goes back, also in those of its `own` stages that `saved`
    lacks. Returns the changes that have to stay, as the network is a copy.
    """
    stages = saved["manifest"]["stages"]
    kept = {t.key for record, t in timed_of(network, stages) if "reached" in record["details"]}
    known = {timed.key: timed for _, timed in timed_of(network, [*stages, *own])}
    ahead = [(t.reached["order"], t) for t in known.values() if t.reached and t.key not in kept]
    for _, timed in sorted(ahead, key=lambda each: -each[0]):
        if timed.undo is not None:
            timed.undo.close()
            timed.reached, timed.undo, timed.froze = None, None, []
    make_reached(network, saved)
    return [timed for _, timed in ahead if timed.reached]


def make_reached(network: nn.Module, saved: Saved, stages_left: int = 0) -> None:
    """Make the changes that training had made before the last `stages_left` stages of `saved`."""
    pairs = timed_of(network, saved["manifest"]["stages"])
    done = [(r["details"]["reached"], r["name"], t) for r, t in pairs if "reached" in r["details"]]
    for reached, name, timed in sorted(done, key=lambda each: each[0]["order"]):
        if timed.reached is None and reached.get("followed", 0) >= stages_left:
            reach(network, timed, name, reached["epoch"], reached["step"])


def note_reached(network: nn.Module, records: list[Record]) -> None:
    """Have the records say which of their changes the network has."""
    for record, timed in timed_of(network, records):
        details = {key: value for key, value in record["details"].items() if key != "reached"}
        record["details"] = details | ({"reached": dict(timed.reached)} if timed.reached else {})


def update_records(network: nn.Module, records: list[Record]) -> None:
    """Note which moments have come. What an earlier run said of its own end no longer holds."""
    note_reached(network, records)
    for record, _ in timed_of(network, records):
        outdated = ("not_applied", "never_reached")
        record["findings"] = [each for each in record["findings"] if each["check"] not in outdated]


def return_to_best(network: nn.Module, saved: Saved, records: list[Record]) -> None:
    """After a fit, give the network the attributes with which its best weights were judged."""
    made = [(record, timed) for record, timed in timed_of(network, records) if timed.reached]
    catch_up(network, saved, records)
    note_reached(network, records)
    for record, timed in made:
        if not timed.reached:
            line = "took effect, but not in the saved model: its best weights are earlier"
            record["summary"] = [*record["summary"], line]
