"""Running one job in a process for each device.

Lightning's own launchers would repeat the whole command, a sweep included, in every rank, and
leave the other ranks waiting when one fails. Here the ranks get one job, and the process that
started them stays outside the group: it ends them all at the first failure, and goes on.
"""

import atexit
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig

from trainprep._cli.attempt import Report, attempt
from trainprep._cli.processes import run_in_processes
from trainprep._cli.secrets import trace_if_unexpected
from trainprep._cli.signals import interruption, is_interrupt
from trainprep._cli.topology import node_count, node_rank
from trainprep._recipe import Recipe
from trainprep._report.narrator import Narrator
from trainprep._run.ranks import Supervised
from trainprep._run.runner import Run
from trainprep._storage.claim import Claim
from trainprep.core._errors import RecipeError, TrainprepError, problem


def run_on_ranks(recipe: Recipe, claim: Claim, narrator: Narrator, count: int) -> Report:
    """The report of the first rank that fails, or else of rank 0, which saves the model."""
    first = node_rank(recipe.settings.trainer) * count
    work = partial(_run_rank, recipe, claim, narrator, HydraConfig.instance().cfg)
    try:
        with _rendezvous(count, node_count(recipe.settings.trainer)) as shared:
            ranks = [{**shared, "LOCAL_RANK": str(n), "RANK": str(first + n)} for n in range(count)]
            # No fork: Lightning, and maybe the user's modules, read the rank as they are imported.
            outcome = run_in_processes(work, ranks, lambda report: report[0]["status"] != "passed")
        if outcome.failure:
            raise TrainprepError(f"Rank {first + outcome.index} {outcome.failure}")
    except (Exception, KeyboardInterrupt) as error:
        run = Run(recipe)
        run.fail(interruption() if is_interrupt(error) else error)
        for record in run.records.values():  # rank 0 has told how far the stages came
            narrator.tell(record, aloud=False)
        trace = trace_if_unexpected(error, recipe.environment)
        return {**run.manifest, "files": []}, trace, narrator
    report: Report = outcome.value
    return report


def _run_rank(recipe: Recipe, claim: Claim, narrator: Narrator, hydra: object) -> Report:
    HydraConfig.instance().cfg = hydra  # type: ignore[assignment]
    manifest, trace, narrator = attempt(recipe, claim, narrator, Supervised())
    if manifest["status"] == "passed" and dist.is_initialized():
        atexit.register(dist.destroy_process_group)  # after the report, as it may block
    return manifest, trace, narrator


@contextmanager
def _rendezvous(count: int, nodes: int) -> Iterator[dict[str, str]]:
    """The environment by which the ranks find each other."""
    # With SLURM_NTASKS, Lightning would take each rank for the job's one task.
    environment = {name: value for name, value in os.environ.items() if name != "SLURM_NTASKS"}
    environment["WORLD_SIZE"] = str(count * nodes)
    if nodes > 1:
        needed = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")
        if missing := [name for name in needed if name not in environment]:
            hint = "Set them on each node, or start the command with torchrun or srun."
            text = f"is {nodes}, but the environment has no {', '.join(missing)}."
            raise RecipeError(problem("trainer.num_nodes", text, hint))
        yield environment
        return
    for _, interface in socket.if_nameindex():
        if interface in ("lo", "lo0"):
            environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    environment |= {"MASTER_ADDR": host, "MASTER_PORT": str(port), "NODE_RANK": "0"}
    if sys.platform == "win32":
        # torch for Windows lacks libuv, which a rank always asks for when it joins a store that
        # its launcher holds. So rank 0 holds the store, as under Lightning's own launchers.
        listener.close()
        yield {"USE_LIBUV": "0", **environment}
        return
    # With the store held here, as torchrun holds it, no other job can take the port.
    store = dist.TCPStore(  # type: ignore[attr-defined, unused-ignore]
        host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    yield {**environment, "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
