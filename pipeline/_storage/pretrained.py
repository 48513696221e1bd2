"""`save.format: pretrained`: a folder that transformers, or timm, opens alone."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trainprep._compat.transformers import kernels_of
from trainprep._data.transforms import is_timm
from trainprep._protocol import Context
from trainprep._run.manifest import Record
from trainprep._run.reload import RELOAD_CHECKS, eval_outputs, output_fault
from trainprep._storage import timm_folder
from trainprep._storage.exporting import KEY, OTHERWISE, Export, no_progress_bars
from trainprep._storage.merge import has_adapters, merged
from trainprep.core._configs import first_line
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._trace.probe import placement
from trainprep.core._walk import Tree

#: The size of the files that hold a sharded model.
_PIECE = "2GB"


def write(job: Export, folder: Path) -> None:
    network: Any = merged(job) if has_adapters(job.model) else job.model
    if hasattr(network, "save_pretrained"):
        with no_progress_bars():
            _write(job, network, folder)
    elif is_timm(network):
        timm_folder.write(job, network, folder)
    else:
        name = type(network).__name__
        text = f"`pretrained` is for the models of transformers and timm, and {name} is none."
        raise RecipeError(problem(KEY, text, OTHERWISE))


def _write(job: Export, network: Any, folder: Path) -> None:
    config = getattr(network, "config", None)
    try:
        getattr(config, "validate", lambda: None)()
    except Exception as error:
        text = "transformers refuses to save the model's config."
        raise RecipeError(problem(KEY, text, first_line(error), OTHERWISE)) from error
    # It copies the tensors of a file into memory.
    network.save_pretrained(folder, **({"max_shard_size": _PIECE} if job.scratch.folder else {}))
    if not (folder / "config.json").exists():
        text = f"{type(network).__name__} saves no config, so nothing can construct it."
        raise RecipeError(problem(KEY, text, OTHERWISE))
    if job.task in ("regression", "classification") and hasattr(config, "problem_type"):
        _described(job, config).save_pretrained(folder)
    job.save_processor(folder)
    try:
        _check_reload(job, network, folder)
    except RecipeError as error:
        reasons = [f"{record['name']}: {found['message']}" for record, found in _told(job.context)]
        explained = (each.with_hints(*reasons, OTHERWISE) for each in error.problems)
        raise RecipeError(*explained) from error.__cause__


def _described(job: Export, config: Any) -> Any:
    """A pipeline squashes and names the outputs by the config, which may be for another task."""
    config, targets = copy.deepcopy(config), job.data.get("targets", [])
    if job.task == "regression":
        config.problem_type = "regression"
        if len(targets) == config.num_labels:
            config.id2label = dict(enumerate(targets))
            config.label2id = {name: at for at, name in enumerate(targets)}
    elif job.classes:
        config.problem_type = None
    return config


def _told(context: Context) -> Iterator[tuple[Record, dict[str, Any]]]:
    """What the stages have said against a reload."""
    for record in context.records:
        yield from ((record, f) for f in record["findings"] if f.get("check") in RELOAD_CHECKS)


def _check_reload(job: Export, network: Any, folder: Path) -> None:
    batch, context = job.batch(network), job.context
    expected = eval_outputs(network, batch)
    with job.scratch.keeping_parameters():
        reloaded = _reloaded(network, folder).to(placement(network)[0])
    _match_buffers(reloaded, network)
    if fault := output_fault(reloaded, batch, expected):
        raise RecipeError(problem(KEY, f"{fault}: a stage changed what no config records."))
    # A setting such as an attention window shows only on inputs longer than the example.
    trees = Tree(network, tensors=False), Tree(reloaded, tensors=False)
    for path in (path for _, found in _told(context) for path in found.get("attributes", ())):
        layer, _, name = path.rpartition(".")
        ours, theirs = (getattr(getattr(t.get(layer), "value", None), name, None) for t in trees)
        if ours != theirs:
            raise RecipeError(problem(KEY, f"a reload has {theirs!r} for {path}, not {ours!r}."))


def _match_buffers(reloaded: Any, network: Any) -> None:
    """A fit in `bf16-true` also casts the buffers that `from_pretrained` makes in float32."""
    dtypes = {node.path: node.value.dtype for node in Tree(network).tensors}
    for node in Tree(reloaded).tensors:
        if node.kind == "buffer":
            node.value.data = node.value.to(dtypes.get(node.path, node.value.dtype))


def _reloaded(network: Any, folder: Path) -> Any:
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    options |= kernels_of(network.config)
    try:
        reloaded, info = type(network).from_pretrained(folder, dtype=network.dtype, **options)
    except Exception as error:
        text = f"{type(network).__name__}.from_pretrained cannot open what was saved."
        raise RecipeError(problem(KEY, text, first_line(error))) from error
    lines = [
        f"{kind.capitalize()}: {listing(sorted(map(str, keys)))}."
        for kind in ("missing", "unexpected", "mismatched")
        if (keys := info.get(f"{kind}_keys"))
    ]
    if lines:
        text = "the model's config no longer describes its tensors, so it would not reload."
        raise RecipeError(problem(KEY, text, *lines))
    return reloaded
