"""Ending all ranks with the message of one that fails, where torchrun or srun has started them.

No process of ours stands outside such a group, and a rank that waits in a collective runs no
signal handler. So the first failure goes into the group's store, which a thread of each rank reads.
"""

import itertools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from trainprep._cli.attempt import Report, attempt
from trainprep._cli.secrets import trace_if_unexpected
from trainprep._compat.torch import default_store
from trainprep._recipe import Recipe
from trainprep._report.narrator import Narrator
from trainprep._run.manifest import Manifest
from trainprep._run.ranks import Group, is_distributed
from trainprep._run.runner import Run
from trainprep._storage.claim import Claim
from trainprep.core._lockstep import note_rank, portable

#: How long a rank has to come to the same end by itself, as after a mistake in the recipe.
GRACE_SECONDS = 10.0
_POLL_SECONDS = 0.5
_jobs = itertools.count()
#: A manifest, and the traceback of an unexpected error.
_Ending = tuple[Manifest, str]


def run_as_rank(
    recipe: Recipe, claim: Claim, narrator: Narrator, conclude: Callable[[Manifest, str], int]
) -> Report:
    """`attempt` the job. If another rank's failure leaves this one stuck, the process ends.

    Args:
        conclude: records and shows a report in that case, and gives the exit status.
    """
    alarm = _Alarm(recipe, conclude)
    watcher = threading.Thread(target=alarm.watch, name="trainprep-alarm", daemon=True)
    watcher.start()
    try:
        manifest, trace, narrator = attempt(recipe, claim, narrator, alarm)
    finally:
        with alarm.ending:  # held for good by a watcher that is ending the process
            alarm.returned.set()
        watcher.join()
    return *alarm.agreed((manifest, trace)), narrator


class _Alarm(Group):
    def __init__(self, recipe: Recipe, conclude: Callable[[Manifest, str], int]) -> None:
        super().__init__()
        self._recipe, self._conclude = recipe, conclude
        self.returned, self.ending = threading.Event(), threading.Lock()
        # torchrun's store outlives a restart, and the processes of a sweep's jobs.
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        number = HydraConfig.get().job.num if HydraConfig.get().mode == RunMode.MULTIRUN else 0
        job = f"{restarts}/{next(_jobs)}/{number}"
        self._first, self._reports, self._done = (
            f"trainprep/alarm/{job}/{name}" for name in ("first", "report", "done")
        )

    def abort(self, error: BaseException) -> None:
        """The others may be in another collective than the exchange that would tell them."""
        if isinstance(error, Exception) and is_distributed():
            copy = portable(error)
            note_rank(copy, self.rank)
            run, trace = Run(self._recipe), trace_if_unexpected(error, self._recipe.environment)
            run.fail(copy)
            with suppress(RuntimeError):
                self._raise(default_store(), ({**run.manifest, "files": []}, trace))
        super().abort(error)

    def _raise(self, store: Any, report: _Ending) -> int:
        """Gives the rank that failed first."""
        store.set(f"{self._reports}/{self.rank}", pickle.dumps(report))
        return int(store.compare_set(self._first, "", str(self.rank)))

    def _report(self, store: Any) -> _Ending:
        first = int(store.get(self._first))
        report: _Ending = pickle.loads(store.get(f"{self._reports}/{first}"))
        return report

    def watch(self) -> None:
        store = None
        with suppress(RuntimeError):  # the store may end with rank 0's process
            while not self.returned.wait(_POLL_SECONDS):
                if store is None and is_distributed():
                    store = default_store().clone()  # the main thread may block its own connection
                if store is not None and store.check([self._first]):
                    self._end_if_stuck(store)

    def _end_if_stuck(self, store: Any) -> None:
        self.returned.wait(GRACE_SECONDS)
        with self.ending:
            if self.returned.is_set():
                return
            status = self._conclude(*self._report(store))
            sys.stdout.flush()
            sys.stderr.flush()
            with suppress(RuntimeError):
                self._wait_for_all(store)
            os._exit(status)

    def agreed(self, report: _Ending) -> _Ending:
        """The report of this rank, or the first failure if this one's only follows from that."""
        if not is_distributed():
            return report
        store, (manifest, trace) = default_store(), report
        with suppress(RuntimeError):
            if manifest["status"] == "passed":
                store.add(self._done, 1)
                return report
            if self._raise(store, report) != self.rank and trace:
                report = self._report(store)
            self._wait_for_all(store)
        return report

    def _wait_for_all(self, store: Any) -> None:
        """The launcher ends all ranks once one has left, and rank 0 may have records to write."""
        deadline, done = time.monotonic() + 3 * GRACE_SECONDS, store.add(self._done, 1)
        while done < dist.get_world_size() and time.monotonic() < deadline:
            time.sleep(0.05)
            done = store.add(self._done, 0)
