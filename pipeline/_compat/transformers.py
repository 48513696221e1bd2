"""The patches of transformers. Importing it imports no transformers."""

import sys
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from trainprep._compat.torch import patched

_DOWNLOADERS = [f"huggingface_hub.{m}" for m in ("file_download", "_snapshot_download", "hf_api")]
_MASK_READERS = ("masking_utils", "modeling_attn_mask_utils", "modeling_utils")


@contextmanager
def masks_unread() -> Iterator[None]:
    """Keep transformers 4 from looking for padding in a batch that has no values.

    It skips those checks while it is compiled. Version 5 recognises fake tensors by itself.
    """
    with ExitStack() as stack:
        if getattr(sys.modules.get("transformers"), "__version__", "").startswith("4."):
            for name in _MASK_READERS:
                if module := sys.modules.get(f"transformers.{name}"):
                    stack.enter_context(patched(module, "is_torchdynamo_compiling", lambda _: True))
        yield


def is_downloading() -> bool:
    """Whether the Hugging Face hub's client is among the callers. Its threads only fetch files."""
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(sys._getframe()))
    return any(name in _DOWNLOADERS for name in modules)


def kernels_of(config: Any) -> dict[str, Any]:
    """The arguments with which a config is opened to run on the same kernels as this one.

    No saved file records them, and other kernels round differently.
    """
    kernels = {}
    for kind in ("attn_implementation", "experts_implementation"):
        parts = {name: getattr(config, name, None) for name in getattr(config, "sub_configs", ())}
        chosen = {name: getattr(part, f"_{kind}", None) for name, part in parts.items()}
        if (own := getattr(config, f"_{kind}", None)) is not None:
            others = {name: each for name, each in chosen.items() if each not in (None, own)}
            kernels[kind] = {"": own, **chosen} if others else own
    return kernels


def reopened(config: Any) -> Any:
    """The config as `from_pretrained` reads it from what `save_pretrained` writes."""
    getattr(config, "validate", lambda: None)()
    with tempfile.TemporaryDirectory() as folder:
        config.to_json_file(f"{folder}/config.json")
        return type(config).from_pretrained(folder, **kernels_of(config))


def float32_patterns(model: Any, dtype: str) -> list[str]:
    """Parts of the paths that `from_pretrained` keeps in float32 under this half type."""
    always = getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    in_float16 = getattr(model, "_keep_in_fp32_modules", None) or ()
    return [*always, *(in_float16 if dtype == "torch.float16" else ())]


def forget_adapters(module: Any) -> None:
    """Take PEFT's notes off a merged module, or `save_pretrained` would write an adapter."""
    for name in ("peft_config", "_hf_peft_config_loaded"):
        vars(module).pop(name, None)


def trainer_shifts_labels(model: Any) -> bool:
    """Whether the Trainer's label smoothing takes the model's outputs for next-token scores."""
    auto = sys.modules.get("transformers.models.auto.modeling_auto")
    return type(model).__name__ in getattr(auto, "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES", {}).values()


#: What `ask_for_label_count` sets.
READ_BY_TRAINER = ("accepts_loss_kwargs", "loss_type")


def ask_for_label_count(model: Any) -> None:
    """Have the Trainer pass `num_items_in_batch`, and count the first label of each row too."""
    model.accepts_loss_kwargs = True
    if hasattr(model, "save_pretrained") and getattr(model, "loss_type", None):
        model.loss_type = None
