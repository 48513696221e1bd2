"""`save.format: pretrained` for a model of timm: the folder that timm writes for the hub."""

import json
from pathlib import Path
from typing import Any

from trainprep._data.transforms import colour_mode, timm_data_config
from trainprep._run.reload import eval_outputs, output_fault
from trainprep._storage.exporting import KEY, OTHERWISE, Export
from trainprep.core._configs import first_line
from trainprep.core._errors import RecipeError, problem
from trainprep.core._trace.probe import placement

#: Arguments of `create_model` that say where the weights were, and not what the model is.
_SOURCE = ("model_name", "pretrained", "checkpoint_path", "cache_dir", "_")


def write(job: Export, network: Any, folder: Path) -> None:
    import timm

    data = job.context.recipe.get("data") or {}
    config: dict[str, Any] = {
        "pretrained_cfg": timm_data_config(network, data.get("size"), colour_mode(network))
    }
    if job.classes and len(job.classes) == network.num_classes:
        config["label_names"] = job.classes
    try:
        timm.models.save_for_hf(network, folder, config, _arguments(job), safe_serialization=True)
        _suit_transformers(folder / "config.json")
        with job.scratch.keeping_parameters():
            reloaded = timm.create_model(f"local-dir:{folder}", pretrained=True)
    except (ValueError, RuntimeError, TypeError, KeyError) as error:
        text = "timm cannot construct this model again from its name and arguments."
        raise RecipeError(problem(KEY, text, first_line(error), OTHERWISE)) from error
    batch = job.batch(network)
    reloaded.to(*placement(network))
    if fault := output_fault(reloaded, batch, eval_outputs(network, batch)):
        text = f"{fault}: a stage changed what timm does not record."
        raise RecipeError(problem(KEY, text, OTHERWISE))
    used = None if job.context.processor is None else "that of `processor.name`"
    job.warn_of_transform("timm's image transform", used)


def _suit_transformers(file: Path) -> None:
    """It passes `num_classes` from the top level, and fails if the arguments have that too."""
    config = json.loads(file.read_bytes())
    config.get("model_args", {}).pop("num_classes", None)
    file.write_text(json.dumps(config, indent=2))


def _arguments(job: Export) -> dict[str, Any]:
    """The recipe's arguments of `create_model`, such as `img_size`."""
    config = job.context.recipe.get("model") or {}
    if config.get("_target_") != "timm.create_model":
        return {}
    given = {key: value for key, value in config.items() if value is not None}
    return {k: v for k, v in given.items() if not k.startswith(_SOURCE)}
