"""How many processes a recipe's `trainer` asks for, read without importing Lightning."""

import os
import re
from typing import Any

_START_METHOD = re.compile(r"^ddp_(spawn|fork|notebook)")
_ALL = ("auto", -1, "-1")


def own_rank(trainer: dict[str, Any]) -> int | None:
    """This process's global rank, if it is one of a group that was started for the job."""
    rank = started_rank()
    return rank if rank is not None and _local_ranks(trainer) else None


def started_rank() -> int | None:
    """The rank that torchrun or srun gave this process, whatever the recipe makes of it."""
    environment = os.environ
    if "LOCAL_RANK" in environment:
        return int(environment.get("RANK", environment["LOCAL_RANK"]))
    interactive = environment.get("SLURM_JOB_NAME") in ("bash", "interactive")
    if int(environment.get("SLURM_NTASKS", 1)) > 1 and not interactive:
        return int(environment.get("SLURM_PROCID", 0))
    return None


def processes_to_start(trainer: dict[str, Any]) -> int:
    """0 if the job needs no group, or if torchrun or srun has started it."""
    return _local_ranks(trainer) if own_rank(trainer) is None else 0


def _local_ranks(trainer: dict[str, Any]) -> int:
    """0 without a process group, and for settings that the Trainer will refuse."""
    strategy, count = trainer.get("strategy"), _device_count(trainer)
    name = str(strategy.get("_target_") if isinstance(strategy, dict) else strategy).lower()
    if "single" in name or "xla" in name:
        return 0
    grouped = re.search("ddp|fsdp|deepspeed|modelparallel", name)
    return count if count > 1 or grouped or node_count(trainer) > 1 else 0


def node_count(trainer: dict[str, Any]) -> int:
    nodes = trainer.get("num_nodes")
    return nodes if isinstance(nodes, int) else 1


def node_rank(trainer: dict[str, Any]) -> int:
    return int(os.environ.get("NODE_RANK", 0)) if node_count(trainer) > 1 else 0


def _device_count(trainer: dict[str, Any]) -> int:
    import torch

    accelerator, devices = str(trainer.get("accelerator") or "cpu").lower(), trainer.get("devices")
    gpus = torch.cuda.device_count() if accelerator in ("gpu", "cuda", "auto") else 0
    if not gpus and accelerator not in ("cpu", "auto"):
        return 0
    if devices in _ALL:
        return gpus or 1
    if isinstance(devices := _parsed(devices), list):
        return len(devices) if len(devices) <= gpus else 0
    count = 1 if devices is None else devices
    return count if type(count) is int and 0 < count <= (gpus or count) else 0


def _parsed(devices: Any) -> Any:
    if not isinstance(devices, str):
        return devices
    parts = [part for part in devices.split(",") if part.strip()]
    return parts if "," in devices else int(devices) if devices.isdecimal() else 0


def planned_ranks(trainer: dict[str, Any]) -> int | None:
    """The world size, also on a machine without those devices. None if `devices` does not say."""
    devices = trainer.get("devices")
    count = _device_count(trainer) if devices in (*_ALL, None) else _parsed(devices)
    count = len(count) if isinstance(count, list) else count
    return count * node_count(trainer) if type(count) is int and count > 0 else None


def with_started_processes(trainer: dict[str, Any]) -> dict[str, Any]:
    """The Trainer's arguments for a process that is a rank already, and must start no others."""
    import torch

    if trainer.get("accelerator") == "auto" and torch.backends.mps.is_available():
        trainer = {**trainer, "accelerator": "cpu"}  # Lightning would choose MPS, and refuse it
    strategy = trainer.get("strategy")
    if isinstance(strategy, str):
        return {**trainer, "strategy": _START_METHOD.sub("ddp", strategy)}
    if isinstance(strategy, dict) and "start_method" in strategy:
        return {**trainer, "strategy": {**strategy, "start_method": "popen"}}
    return trainer
