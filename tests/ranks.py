"""Many checks in one launch of CPU ranks, over loopback.

def scenario():  # at the top level of a test module; every rank calls it
    return job("recipe.yaml", "trainer=fsdp", "mode=fit", out="first")["metrics"]

first, second = on_ranks(scenario, tmp_path)
"""

import importlib
import json
import os
import pickle
import signal
import socket
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

from tests.helpers import python

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}


def on_ranks(function, cwd, world=2, timeout=300):
    """What `function()` returns on each rank of a new gloo group. A failure ends them all."""
    name = f"{function.__module__}:{function.__name__}"
    done = python("-m", "tests.ranks", name, world, timeout, cwd=cwd, env=LOOPBACK)
    assert done.returncode == 0, done.stderr[-6000:]
    return [pickle.loads(Path(cwd, f"result{rank}.pickle").read_bytes()) for rank in range(world)]


def job(*arguments, out, status=0):
    """Run the command in every rank, as under torchrun. Gives the manifest in the folder `out`."""
    from trainprep._cli import main

    settings = ["trainer.accelerator=cpu", f"trainer.devices={dist.get_world_size()}"]
    ended = main([*map(str, arguments), *settings, f"hydra.run.dir={out}"])
    assert ended == status, f"{arguments} ended with status {ended}"
    dist.barrier()
    return json.loads(Path(out, "manifest.json").read_text())


def _rank(function, rank, world, timeout, address):
    signal.alarm(timeout)  # no rank outlives a test that is killed
    os.environ.update(LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE=str(world))
    store = dist.TCPStore(*address, timeout=timedelta(seconds=timeout))
    options = {"rank": rank, "world_size": world, "timeout": timedelta(seconds=timeout)}
    dist.init_process_group("gloo", store=store, **options)
    Path(f"result{rank}.pickle").write_bytes(pickle.dumps(function()))
    dist.barrier()


def fork_ranks(function, world=2, timeout=300):
    """Gives the exit status. Imports are made once, before the fork."""
    for module in ("torch.distributed.fsdp", "trainprep._training.fit", "trainprep._cli.launch"):
        importlib.import_module(module)
    # A store in a file would be damaged by the tests that let a rank's writes fail.
    listener = socket.create_server(("127.0.0.1", 0))
    running, address = set(), listener.getsockname()
    for rank in range(world):
        if pid := os.fork():
            running.add(pid)
            continue
        status = 1
        try:
            listener.close()
            _rank(function, rank, world, timeout, address)
            status = 0
        except BaseException:
            traceback.print_exc()
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
    options = {"wait_for_workers": False, "master_listen_fd": listener.detach()}
    _store = dist.TCPStore(*address, is_master=True, **options)
    while running:
        pid, status = os.wait()
        running.discard(pid)
        if status:
            for pid in running:
                os.kill(pid, signal.SIGKILL)
            return 1
    return 0


if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(":")
    sys.exit(fork_ranks(getattr(importlib.import_module(module), name), *map(int, sys.argv[2:])))
