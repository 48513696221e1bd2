"""One rank of a job. The supervisor starts it, and writes the job to its standard input."""

import json
import os
import pickle
import sys
import threading
import time
from pathlib import Path


def main() -> None:
    folders, report, job = pickle.load(sys.stdin.buffer)
    sys.path[:] = folders
    threading.Thread(target=_end_with_supervisor, args=(os.dup(0),), daemon=True).start()
    _run(job, report)


def _end_with_supervisor(pipe: int) -> None:
    os.read(pipe, 1)  # nothing more is written, so this returns when the other end is gone
    os._exit(1)


def _run(job: bytes, report: Path) -> None:
    import torch.distributed as dist
    from hydra.core.hydra_config import HydraConfig

    from trainprep._cli.attempt import attempt
    from trainprep._run.ranks import Supervised
    from trainprep._storage.atomic import write_text

    recipe, directory, HydraConfig.instance().cfg = pickle.loads(job)
    manifest, traceback = attempt(recipe, directory, Supervised())
    sys.stdout.flush()
    passed = manifest["status"] == "passed"
    write_text(
        report, json.dumps({"manifest": manifest, "traceback": traceback, "time": time.time()})
    )
    if passed and dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
