"""A model's own tokenizer, and what the model must share with it: a pad id and a vocabulary."""

from typing import Any

import torch
from torch import nn

from trainprep.core._configs import transformer_in
from trainprep.core._errors import RecipeError, problem
from trainprep.core._extras import optional
from trainprep.core._trace.fake import copy_attributes
from trainprep.core._walk import Tree

#: transformers writes 1e30 for a tokenizer without a limit.
_NO_LIMIT = 10**9


def from_hub(auto: str, what: str, name: str | None, options: dict[str, Any]) -> Any:
    """What one of transformers' Auto classes finds under `name`."""
    hint = "Name a folder or a hub repository that has one: +processor.name=NAME_OR_FOLDER"
    if not name:
        text = f"the model was not loaded by name, so it has no {what} of its own."
        raise RecipeError(problem("processor", text, hint))
    transformers = optional("transformers", "transformers", "processor")
    try:
        found = getattr(transformers, auto).from_pretrained(name, **options)
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        text = f"found no {what} in {name!r}."
        raise RecipeError(problem("processor", text, cause, hint)) from error
    # From a config alone, transformers makes a tokenizer to which every word is unknown.
    if hasattr(found, "all_special_ids") and len(found) <= len(set(found.all_special_ids)) + 1:
        raise RecipeError(problem("processor", f"found no {what}'s vocabulary in {name!r}.", hint))
    return found


def give_pad_token(tokenizer: Any, config: Any = None) -> None:
    """A tokenizer without a pad token borrows a special one, so that no table has to grow."""
    if tokenizer.pad_token_id is not None:
        return
    wanted = getattr(config, "pad_token_id", None), tokenizer.eos_token_id, tokenizer.unk_token_id
    found = next((each for each in wanted if each in tokenizer.all_special_ids), None)
    if found is None:
        text = "the tokenizer has no pad token, and no eos or unk token to pad with."
        raise RecipeError(problem("processor", text, "Save it with a `pad_token`."))
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(found)


def positions_of(transformer: Any) -> int | None:
    """How many tokens the model has positions for."""
    if transformer is None:
        return None
    count = getattr(transformer.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(count, int) or count <= 0:
        return None
    for node in Tree(transformer, tensors=False).modules:
        table: Any = node.value
        is_positions = isinstance(table, nn.Embedding) and "position" in node.path
        if is_positions and table.num_embeddings == count and table.padding_idx is not None:
            return int(count - table.padding_idx - 1)  # as in RoBERTa, they start after the pad's
    return count


def length_limit(tokenizer: Any, transformer: Any) -> int | None:
    limits = tokenizer.model_max_length, positions_of(transformer)
    return min((int(each) for each in limits if each and each < _NO_LIMIT), default=None)


def rows_of(transformer: Any) -> int:
    return int(transformer.get_input_embeddings().weight.shape[0])


def set_pad_id(transformer: Any, pad_id: int) -> None:
    """A decoder's classifier finds a row's last token by this id, and not by the mask."""
    generation = getattr(transformer, "generation_config", None)
    transformer.config.get_text_config().pad_token_id = pad_id
    for config in (transformer.config, generation):
        if config is not None and hasattr(config, "pad_token_id"):
            config.pad_token_id = pad_id


def set_class_names(transformer: Any, names: list[str]) -> None:
    transformer.config.id2label = dict(enumerate(names))
    transformer.config.label2id = {name: at for at, name in enumerate(names)}


def grow(transformer: Any, rows: int) -> None:
    """Give the embeddings, and a head over the vocabulary, at least so many rows."""
    if rows > rows_of(transformer):
        head = transformer.get_output_embeddings()
        old = {name: getattr(head, name, None) for name in ("weight", "bias")}
        transformer.resize_token_embeddings(rows, mean_resizing=False)
        for name, tensor in old.items():  # an untied head is made anew, without the loader's marks
            if isinstance(tensor, nn.Parameter):
                copy_attributes(tensor, getattr(transformer.get_output_embeddings(), name))


@torch.no_grad()
def start_at_mean(transformer: Any, ids: list[int], known: int) -> None:
    """A token that starts at the mean of the first `known` ones is never the likeliest."""
    layers = transformer.get_input_embeddings(), transformer.get_output_embeddings()
    tensors = [getattr(layer, name, None) for layer in layers for name in ("weight", "bias")]
    for tensor in tensors:
        if tensor is not None and len(tensor) == rows_of(transformer):
            tensor[ids] = tensor[:known].mean(0, dtype=torch.float32).to(tensor.dtype)


def restore(model: nn.Module, manifest: dict[str, Any]) -> None:
    """Do to a freshly constructed model what the processor did in the run of this manifest."""
    record, names = manifest.get("processor", {}), manifest.get("data", {}).get("id2label")
    if not (record or names) or (transformer := transformer_in(model)) is None:
        return
    if "embedding_rows" in record:
        grow(transformer, record["embedding_rows"])
    if "pad_token_id" in record:
        set_pad_id(transformer, record["pad_token_id"])
    if names:
        set_class_names(transformer, names)
