"""The memory that a plan foresees for each rank, in words."""

from rich.filesize import decimal

from trainprep._run.manifest import Manifest


def memory_lines(manifest: Manifest) -> list[str]:
    """A heading and its details. Empty unless the run planned for sharding."""
    if not (memory := manifest.get("memory")):
        return []
    ranks, replicas, state = memory["ranks"], memory["replicas"], memory["optimizer_state"]
    mesh = f", in {replicas} replicas of {ranks // replicas}" if replicas > 1 else ""
    total = ("at least " if state is None else "") + decimal(memory["total"])
    parts = [f"{name} {decimal(memory[name])}" for name in ("weights", "buffers", "gradients")]
    optimizer = f" ({memory['optimizer'].rpartition('.')[2]})" if "optimizer" in memory else ""
    parts += [] if state is None else [f"optimizer state {decimal(state)}{optimizer}"]
    lines = [f"memory for each rank of {ranks:,}{mesh}: {total}", ", ".join(parts)]
    if state is None:
        lines.append(f"the optimizer's state is unknown: {memory['unknown']}")
    if "assumed" in memory:
        lines.append(f"assumed: {memory['assumed']}")
    if gathered := memory.get("gathered"):
        block = f"{gathered['path']} and what is around it" if gathered["path"] else "the model"
        weights, gradients = decimal(gathered["weights"]), decimal(gathered["gradients"])
        lines.append(f"a step also gathers {block}: weights {weights}, gradients {gradients}")
    return [*lines, "not included: activations, and the buffers of communication and of the step"]
