"""Running one job in a process for each device.

Lightning's own launchers would repeat the whole command, a sweep included, in every rank, and
leave the other ranks waiting when one fails. Here the ranks get one job, and the process that
started them stays outside the group: it ends them all at the first failure, and goes on.
"""

import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from trainprep._cli.topology import node_count
from trainprep._recipe import Recipe
from trainprep._run.manifest import Manifest
from trainprep._run.runner import Run
from trainprep.core._errors import RecipeError, TrainprepError, problem

_POLL_SECONDS = 0.05
# For ranks that have done their work, and only have to exit.
_EXIT_SECONDS = 30.0
Process = subprocess.Popen[bytes]


def run_on_ranks(recipe: Recipe, directory: Path, count: int) -> tuple[Manifest, str]:
    """The job's manifest, and the traceback of an unexpected error. Rank 0 saves the model."""
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="trainprep-")))
        shared = cleanup.enter_context(_meeting_place(count, node_count(recipe.settings.trainer)))
        reports = [scratch / f"{rank}.json" for rank in range(count)]
        ranks = [cleanup.enter_context(_process(shared, rank, count)) for rank in range(count)]
        job = pickle.dumps((recipe, directory, HydraConfig.instance().cfg))
        for process, report in zip(ranks, reports, strict=True):
            assert process.stdin is not None
            with suppress(BrokenPipeError):  # it has died, which is found out below
                pickle.dump((sys.path, report, job), process.stdin)
                process.stdin.flush()
        while (outcome := _outcome(recipe, ranks, reports)) is None:
            time.sleep(_POLL_SECONDS)
        for process in ranks if outcome["manifest"]["status"] == "passed" else ():
            with suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
    return outcome["manifest"], outcome["traceback"]


def unfinished(recipe: Recipe, error: BaseException) -> Manifest:
    """The manifest of a job that no rank has reported on."""
    run = Run(recipe)
    run.fail(error)
    return {**run.manifest, "files": []}


@contextmanager
def _meeting_place(count: int, nodes: int) -> Iterator[dict[str, str]]:
    """The environment that the ranks share."""
    # With SLURM_NTASKS, Lightning would take each rank for the job's one task.
    environment = {name: value for name, value in os.environ.items() if name != "SLURM_NTASKS"}
    environment["WORLD_SIZE"] = str(count * nodes)
    if nodes > 1:
        if missing := [
            n for n in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if n not in os.environ
        ]:
            hint = "Set them on each node, or start the command with torchrun or srun."
            text = f"is {nodes}, but the environment has no {', '.join(missing)}."
            raise RecipeError(problem("trainer.num_nodes", text, hint))
        yield environment
        return
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    # With the store held here, as torchrun holds it, no other job can take the port.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    store = TCPStore(
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    environment |= {"MASTER_ADDR": host, "MASTER_PORT": str(store.port), "NODE_RANK": "0"}
    yield {**environment, "TORCHELASTIC_USE_AGENT_STORE": "True"}


@contextmanager
def _process(shared: dict[str, str], local_rank: int, count: int) -> Iterator[Process]:
    rank = int(shared["NODE_RANK"]) * count + local_rank
    environment = {**shared, "LOCAL_RANK": str(local_rank), "RANK": str(rank)}
    command = [sys.executable, "-P", "-m", "trainprep._cli.worker"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
    try:
        yield process
    finally:
        process.kill()  # Lightning answers SIGTERM with collectives, which a lost rank would block
        process.wait()
        assert process.stdin is not None
        with suppress(BrokenPipeError):
            process.stdin.close()


def _outcome(recipe: Recipe, ranks: list[Process], reports: list[Path]) -> dict[str, Any] | None:
    """The report that settles the job: the first failure, or rank 0's once all have passed."""
    ended = [process.poll() for process in ranks]
    found = [json.loads(report.read_bytes()) if report.exists() else None for report in reports]
    for rank, (status, report) in enumerate(zip(ended, found, strict=True)):
        if status is not None and report is None:
            how = (
                f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            )
            hint = "The system may have run out of memory." if status == -9 else ""
            error = TrainprepError(problem("", f"Rank {rank} {how}, without an error.", hint))
            return {"manifest": unfinished(recipe, error), "traceback": ""}
    if failures := [each for each in found if each and each["manifest"]["status"] != "passed"]:
        first: dict[str, Any] = min(failures, key=lambda report: report["time"])
        return first
    return found[0] if all(found) else None
