"""`save.format: adapter`: a folder that PEFT opens alone, on a fresh base.

PEFT saves only its own tensors. So the recipe's `model` is constructed again, with another seed,
and every tensor that differs from that base is saved too.
"""

import copy
import inspect
import re
import warnings
from pathlib import Path
from typing import Any

import torch
import yaml
from torch import Tensor, nn

from trainprep._data.tokenizers import grow, rows_of
from trainprep._run.plans import REPLAYED
from trainprep._run.reload import eval_outputs, output_fault
from trainprep._storage.copies import sharing_copy
from trainprep._storage.exporting import KEY, OTHERWISE, Export, no_progress_bars
from trainprep._storage.merge import has_adapters, inside_wrapper, wrapped_layers
from trainprep._storage.weights import State, state_of, write_state
from trainprep.core._adapters import adapter_parts
from trainprep.core._configs import first_line, transformer_in
from trainprep.core._errors import RecipeError, listing, problem
from trainprep.core._random import derive_seed, isolated_rng
from trainprep.core._trace.probe import placement
from trainprep.core._walk import Node, Tree, join, unwrap

_PREFIX = "base_model.model."
_WEIGHTS = "adapter_model.safetensors"
#: What PEFT's layers add to the path of a tensor of the base.
_INSERTED = re.compile(r"\.(base_layer|token_adapter|original_module)(?=\.)")
_CONTAINERS = nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict
_MERGED = "For a model of transformers or timm, save.format=pretrained holds all of it."
#: A warning is given if the folder repeats more than this share of the base.
_LARGE = 0.5


def no_adapters() -> RecipeError:
    hint = "Add a `lora` stage, or write save.format=pretrained."
    return RecipeError(problem(KEY, "is `adapter`, but the model has no adapters.", hint))


def write(job: Export, folder: Path) -> None:
    if not has_adapters(job.model):
        raise no_adapters()
    with no_progress_bars(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # PEFT's advice on what is measured here
        _write(job, folder)


def _write(job: Export, folder: Path) -> None:
    import peft

    name, config = _config_of(job.model)
    network, base = inside_wrapper(job.model), _fresh_base(job)
    config.base_model_name_or_path = getattr(base, "name_or_path", None) or None
    config.revision = config.revision or _base_config(job)[0].get("revision")
    own = peft.get_peft_model_state_dict(job.model, adapter_name=name, save_embedding_layers=False)
    changed = _changed(job, _with_adapters(job, base, config, name), own)
    stem = _PREFIX if network is job.model else ""
    state = {stem + key: value.clone() for key, value in own.items()}
    state |= {_PREFIX + key: value for key, value in changed.items()}
    folder.mkdir()
    job.save_processor(folder)
    batch = job.batch(network)
    expected = eval_outputs(job.model, batch)
    if any(value.is_floating_point() and value.itemsize < 4 for value in _adapter_weights(network)):
        job.record["half_adapters"] = True
    # A layer that PEFT wraps may not suit the code around it. Loaded into the base, it always does.
    for layers in dict.fromkeys([_whole_layers(Tree(network), changed), ()]):
        whole = {f"{_PREFIX}{path}.": state_of(network.get_submodule(path)) for path in layers}
        rest = {stem + key: value for stem, part in whole.items() for key, value in part.items()}
        write_state(folder / _WEIGHTS, state | rest)
        _write_config(config, layers, type(base), folder)
        if not (fault := _reload_fault(job, base, folder, batch, expected)):
            break
    else:
        text = f"on a fresh base, {fault}."
        if (hint := _pad_like_the_run(job, base)) and not _reload_fault(
            job, base, folder, batch, expected
        ):
            raise RecipeError(problem(KEY, text, hint, _MERGED, OTHERWISE))
        raise _refusal(job, text)
    _describe(job, base, changed, folder)


def _config_of(model: nn.Module) -> tuple[str, Any]:
    """The one adapter's name, and a copy of its config."""
    configs = getattr(model, "peft_config", None)
    if not configs:
        text = f"the adapters belong to a part of {type(model).__name__}, not to the whole model."
        raise RecipeError(problem(KEY, text, "Add them with a `lora` stage.", OTHERWISE))
    if len(configs) > 1:
        text = f"a folder holds one adapter, and the model has {listing(map(repr, configs))}."
        raise RecipeError(problem(KEY, text, _MERGED, OTHERWISE))
    [(name, config)] = configs.items()
    return name, copy.deepcopy(config)


def _base_config(job: Export) -> tuple[dict[str, Any], str]:
    """The recipe's `model`, or what it hands to PEFT to be wrapped; and its key."""
    config, key = job.context.recipe["model"], "model"
    while config["_target_"].startswith("peft.") and isinstance(config.get("model"), dict):
        config, key = config["model"], f"{key}.model"
    return config, key


def _fresh_base(job: Export) -> Any:
    """What a user constructs. With another seed, all that its constructor draws is different."""
    with isolated_rng(derive_seed(job.context.seed, "base")), job.scratch.keeping_parameters():
        base: Any = unwrap(job.context.instantiate(*_base_config(job)))
        if inside_wrapper(base) is not base:
            base = base.base_model if base.active_peft_config.is_prompt_learning else base.unload()
        ours, theirs = transformer_in(job.model), transformer_in(base)
        has_tokens = hasattr(job.context.processor, "get_vocab") and None not in (ours, theirs)
        if has_tokens and rows_of(ours) > rows_of(theirs):
            grow(theirs, len(job.context.processor))  # as AutoPeftModel does
            job.record["embedding_rows"] = rows_of(theirs)
    # The dtype is chosen by whoever opens the folder.
    tensors = Tree(inside_wrapper(job.model)).tensors
    dtypes = {_INSERTED.sub("", node.path): node.value.dtype for node in tensors}
    for node in Tree(base).tensors:
        if (dtype := dtypes.get(node.path, node.value.dtype)) != node.value.dtype:
            node.value.data = job.scratch.kept(node.value.data.to(dtype))
            job.record["dtype"] = str(placement(job.model)[1])
    return base.to(placement(job.model)[0])


def _with_adapters(job: Export, base: nn.Module, config: Any, name: str) -> nn.Module:
    import peft

    try:
        wrapped = peft.get_peft_model(sharing_copy(base), copy.deepcopy(config), name)
    except Exception as error:
        text = f"PEFT cannot add the adapter to a fresh base ({first_line(error)})."
        raise _refusal(job, text) from error
    network: nn.Module = inside_wrapper(wrapped)
    return network


def _changed(job: Export, fresh: nn.Module, saved: State) -> State:
    """The tensors that differ from those of `fresh`, apart from those that PEFT has `saved`."""
    network = inside_wrapper(job.model)
    ours, theirs = (
        {key: value for key, value in state_of(each).items() if isinstance(value, Tensor)}
        for each in (network, fresh)
    )
    kinds = {
        "lacks": [key for key in ours if key not in theirs],
        "also has": [key for key in theirs if key not in ours],
        "has another shape of": [k for k in ours if theirs.get(k, ours[k]).shape != ours[k].shape],
    }
    if said := [f"{verb} {listing(keys, 2)}" for verb, keys in kinds.items() if keys]:
        text = f"an adapter cannot change a model's structure, and a fresh base {said[0]}."
        raise _refusal(job, text)
    known = {value.data_ptr() for value in saved.values()}
    unread = _unread_rows(Tree(network))
    changed = {}
    for key, value in ours.items():
        if value.data_ptr() in known or "original_module" in key.split("."):
            continue
        other = theirs[key].to(value.dtype)
        if rows := unread.get(value.data_ptr()):
            differing = (value != other).flatten(1).any(1).nonzero().flatten().tolist()
            if not rows.issuperset(differing):
                changed[key] = value
        elif not torch.equal(value, other):
            changed[key] = value
    return changed


def _unread_rows(tree: Tree) -> dict[int, set[int]]:
    """By a table's address, the rows for which PEFT's trainable tokens stand in all its layers."""
    found: dict[int, set[int]] = {}
    for node in tree.parameters:
        above = [layer.parent for layer, _ in node.links]
        indices = [vars(each).get("token_indices", {}) for each in above if each is not None]
        if node.name == "weight" and indices and len(indices) == len(above) and all(indices):
            rows = ({row for each in by_name.values() for row in each} for by_name in indices)
            found[node.value.data_ptr()] = set.intersection(*rows)
    return found


def _whole_layers(tree: Tree, changed: State) -> tuple[str, ...]:
    """The changed layers to list as `modules_to_save`, which leaves the base as it is."""
    adapted = set(wrapped_layers(tree))
    paths = [path for node in tree.modules for path in node.aliases]

    def is_whole(node: Node) -> bool:
        inner = Tree(node.value)
        tensors = [tree.node_of(each.value) for each in inner.tensors if each.registered]
        holders = {each.owner for each in tensors}
        if not holders or holders != {each.owner for each in tensors if each.path in changed}:
            return False
        if isinstance(node.value, _CONTAINERS) or wrapped_layers(inner):
            return False
        arguments = inspect.signature(node.value.forward).parameters.values()
        if sum(each.kind is not each.VAR_KEYWORD for each in arguments) != 1:
            return False
        # PEFT takes a name for every layer whose path has it, and its copy of a layer has no ties.
        alike = re.compile(rf"(^|.*\.){re.escape(node.path)}($|\..*)")
        others = (path for path in paths if not f"{path}.".startswith(f"{node.path}."))
        return all(len(each.aliases) == 1 for each in tensors) and not any(map(alike.match, others))

    found: list[str] = []
    pending = [tree.root]
    while pending:
        node = pending.pop()
        if node in adapted or not any(key.startswith(join(node.path, "")) for key in changed):
            continue
        if node.path and is_whole(node):
            found.append(node.path)
        else:
            pending += [each for each in tree.children(node) if each.kind == "module"][::-1]
    return tuple(found)


def _write_config(config: Any, layers: tuple[str, ...], base: type, folder: Path) -> None:
    config = copy.deepcopy(config)
    config.inference_mode = True
    if layers:
        config.modules_to_save = [*(getattr(config, "modules_to_save", None) or []), *layers]
    if isinstance(getattr(config, "target_modules", None), set):
        config.target_modules = sorted(config.target_modules)
    auto = {"base_model_class": base.__name__, "parent_library": base.__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else auto)


def _adapter_weights(network: nn.Module) -> list[Tensor]:
    return [node.value for node in adapter_parts(Tree(network)) if node.kind == "parameter"]


def _reload_fault(
    job: Export, base: nn.Module, folder: Path, batch: Any, expected: Any
) -> str | None:
    import peft

    widens = not job.record.get("half_adapters")
    try:
        reloaded = peft.PeftModel.from_pretrained(
            sharing_copy(base), folder, torch_device="cpu", autocast_adapter_dtype=widens
        )
    except Exception as error:
        return f"PEFT cannot open what was saved ({first_line(error)})"
    return output_fault(reloaded, batch, expected)


def _pad_like_the_run(job: Export, base: nn.Module) -> str | None:
    """Give the base the run's pad id, if it has another, and say how a recipe does that."""
    models = [transformer_in(each) for each in (job.model, base)]
    if None in models:
        return None
    configs = [each.config.get_text_config() for each in models]
    ours, theirs = (getattr(each, "pad_token_id", None) for each in configs)
    if ours == theirs:
        return None
    configs[1].pad_token_id = ours
    return (
        f"The run pads with the id {ours}, and the base's config has {theirs}. "
        f"Write: ++{_base_config(job)[1]}.pad_token_id={ours}"
    )


def _refusal(job: Export, text: str) -> RecipeError:
    """The error, with the likely cause and what works instead."""
    hints = []
    records = (each for each in job.context.records if each["effect"] in REPLAYED)
    if stages := [repr(each["name"]) for each in records if each["kind"] != "lora"]:
        hints.append(
            f"The base is the recipe's `model`, without the work of {listing(stages)}. Give the "
            "change to its constructor, as with `num_labels` or `num_classes`, or export the "
            "changed model first and train the adapter on that."
        )
    return RecipeError(problem(KEY, text, *hints, _MERGED, OTHERWISE))


def _describe(job: Export, base: nn.Module, changed: State, folder: Path) -> None:
    """Say what the base is, in the folder, and how much of it the folder repeats."""
    job.record["base_tensors"] = list(changed)
    size = sum({value.data_ptr(): value.numel() for value in changed.values()}.values())
    if size > _LARGE * (total := sum(node.value.numel() for node in Tree(base).tensors)):
        job.warnings["large_adapter"] = (
            f"`adapter/` also holds {size / total:.0%} of the base, as these tensors differ from "
            f"those that the recipe's `model` constructs: {listing(changed, 3)}."
        )
    lines = [
        "# A PEFT adapter",
        "Open it with `peft.PeftModel.from_pretrained(base, folder)`. The base is:",
        f"```yaml\n{yaml.safe_dump(_base_config(job)[0], sort_keys=False)}```",
    ]
    if rows := job.record.get("embedding_rows"):
        lines.append(f"It has added tokens: first call `base.resize_token_embeddings({rows})`.")
    if dtype := job.record.get("dtype"):
        lines.append(f"It was trained with the base in `{dtype}`.")
    if job.record.get("half_adapters"):
        lines.append("The adapters ran in half precision, as with `autocast_adapter_dtype=False`.")
    if job.classes:
        names = yaml.safe_dump(dict(enumerate(job.classes)), allow_unicode=True)
        lines += ["Its classes are:", f"```yaml\n{names}```"]
    card = "---\nlibrary_name: peft\n---\n" + "\n\n".join(lines) + "\n"
    (folder / "README.md").write_text(card, encoding="utf-8")
