"""The recipe's `processor`: it joins the model with the data, once the model is built."""

import inspect
from dataclasses import replace
from typing import Any

from torch import nn

from trainprep._data import tokenizers, transforms
from trainprep._data.hub import Tokenized
from trainprep._data.images import Images
from trainprep._data.samples import Notes
from trainprep._data.texts import Texts
from trainprep._protocol import Context
from trainprep._recipe import Recipe
from trainprep._recipe.training import ProcessorKeys
from trainprep.core._configs import transformer_in
from trainprep.core._errors import RecipeError, counted, listing, problem
from trainprep.core._random import derive_seed, isolated_rng

#: The arguments of `from_pretrained` that say where a model's files are.
_HUB_OPTIONS = (
    "revision",
    "cache_dir",
    "token",
    "local_files_only",
    "trust_remote_code",
    "subfolder",
)


def hub_options(config: dict[str, Any] | None) -> dict[str, Any]:
    """Those arguments of the recipe's `model`, or of the model that it wraps."""
    config = config or {}
    inner = hub_options(config["model"]) if isinstance(config.get("model"), dict) else {}
    return inner | {key: config[key] for key in _HUB_OPTIONS if config.get(key) is not None}


class Processing:
    """Finds the model's processor on first need, and sets it in `context.processor`."""

    def __init__(self, recipe: Recipe, context: Context, model: nn.Module, notes: Notes) -> None:
        self._keys = recipe.settings.processor or ProcessorKeys()
        self._config = None if context.handed_in else recipe.settings.model
        self._context, self._model, self._notes = context, model, notes
        self.transformer = transformer_in(model)
        #: The channels that the images were given, if those were taken from the built model.
        self._mode: str | None = None
        #: The manifest's `processor`.
        self.record: dict[str, Any] = {}

    def load(self) -> None:
        """Load what the recipe asks for, by the kind of input that the model takes."""
        takes = getattr(self.transformer, "main_input_name", None)
        if takes == "pixel_values" and not self._keys.add_tokens:
            self._image_processor()
        elif takes == "input_ids" or self._keys.add_tokens:
            self._tokenizer()
        elif takes is not None:
            text = f"is for text and images, but {type(self.transformer).__name__} takes {takes}."
            raise RecipeError(problem("processor", text, "Remove it."))

    def _from_hub(self, auto: str, what: str) -> Any:
        name = self._keys.name or getattr(self.transformer, "name_or_path", None)
        options = {} if self._keys.name else hub_options(self._config)
        self._context.processor = found = tokenizers.from_hub(auto, what, name, options)
        self.record |= {"name": name, "class": type(found).__name__}
        self._notes.summary.append(f"processor: {type(found).__name__} of {name}")
        return found

    def _tokenizer(self) -> Any:
        if hasattr(self._context.processor, "pad_token_id"):
            return self._context.processor
        tokenizer = self._from_hub("AutoTokenizer", "tokenizer")
        config = self.transformer and self.transformer.config.get_text_config()
        tokenizers.give_pad_token(tokenizer, config)
        if self._keys.add_tokens:
            self._add_tokens(tokenizer)
        self.record["pad_token_id"] = pad_id = tokenizer.pad_token_id
        if self.transformer is not None:
            self._check_id(pad_id)
            if (before := getattr(config, "pad_token_id", None)) != pad_id:
                self._notes.summary.append(f"config.pad_token_id: {pad_id}, in place of {before}")
            tokenizers.set_pad_id(self.transformer, pad_id)
        return tokenizer

    def _add_tokens(self, tokenizer: Any) -> None:
        transformer, context = self.transformer, self._context
        if transformer is None:
            text = f"needs a model of transformers, and {type(self._model).__name__} holds none."
            raise RecipeError(problem("processor.add_tokens", text))
        known, rows, had = len(tokenizer), tokenizers.rows_of(transformer), tokenizer.get_vocab()
        new = [token for token in dict.fromkeys(self._keys.add_tokens) if token not in had]
        tokenizer.add_tokens(self._keys.add_tokens)
        added = {token: tokenizer.convert_tokens_to_ids(token) for token in new}
        needed = max(rows, *(index + 1 for index in added.values()), 0)
        if not context.awaits_shards:
            context.settle()
        if not context.dry:  # transformers cannot resize tensors that have no values
            with context.computing():
                with isolated_rng(derive_seed(context.seed, "tokens")):
                    tokenizers.grow(transformer, needed)
                # A row that the table had may be trained, as in a model that was saved with it.
                if fresh := [index for index in added.values() if index >= rows]:
                    tokenizers.start_at_mean(transformer, fresh, min(known, rows))
        context.added_tokens = list(added.values())
        self.record |= {"added_tokens": added, "embedding_rows": needed}
        text = f"added {counted(len(added), 'token')}; the embeddings have {needed:,} rows"
        self._notes.summary.append(text)
        if old := [repr(token) for token in self._keys.add_tokens if token in had]:
            self._notes.summary.append(f"in the vocabulary already: {listing(old)}")

    def _check_id(self, highest: int) -> None:
        if highest >= (
            rows := self.record.get("embedding_rows") or tokenizers.rows_of(self.transformer)
        ):
            text = f"the tokenizer gives the id {highest:,}, but the embeddings have {rows:,} rows."
            hint = "Name the tokenizer that the model was made for, in `processor.name`."
            raise RecipeError(problem("processor", text, hint))

    def _image_processor(self) -> Any:
        return self._context.processor or self._from_hub("AutoImageProcessor", "image processor")

    def join(self, parts: dict[str, Any]) -> None:
        """Give each split what it needs of the model to make batches."""
        for part in parts.values():
            if isinstance(part, Texts) and part.padding is None:
                self._join_texts(part)
            elif isinstance(part, Tokenized):
                config = self.transformer and self.transformer.config.get_text_config()
                pad_id = self.record.get("pad_token_id", getattr(config, "pad_token_id", None))
                if pad_id is None and part.padding.is_causal:
                    pad_id = 0  # masked, and after all that is predicted
                part.padding = replace(part.padding, pad_id=pad_id, without=self._not_taken())
        if images := [part for part in parts.values() if isinstance(part, Images)]:
            if (mode := images[0].mode) is None:
                self._mode = mode = transforms.colour_mode(self._model)
            transform = images[0].transform or self._transform(images[0].size, mode)
            for part in images:
                part.transform, part.mode = transform, mode
        if self._keys.name and not self.record:
            raise RecipeError(problem("processor.name", "has no use with this model and data."))

    def check_channels(self, model: nn.Module) -> None:
        if self._mode is not None and (mode := transforms.colour_mode(model)) != self._mode:
            count = 1 if mode == "L" else 3
            text = f"is taken from the built model, but after the stages that takes {count}."
            raise RecipeError(problem("data.channels", text, f"Write: ++data.channels={count}"))

    def _join_texts(self, part: Texts) -> None:
        tokenizer, positions = self._tokenizer(), tokenizers.positions_of(self.transformer)
        asked, least = part.source.max_length, tokenizer.num_special_tokens_to_add(True) + 1
        if asked and positions and asked > positions:
            text = f"is {asked:,}, but the model has {positions:,} positions."
            raise RecipeError(problem("data.max_length", text, "Lower it, or leave it out."))
        if asked and asked < least:
            text = f"is {asked}, which leaves no room beside the tokenizer's special tokens."
            raise RecipeError(problem("data.max_length", text))
        if positions and part.labels is not None and hasattr(self._model, "save_pretrained"):
            # Its forward counts positions from the left, so padding there would shift the text.
            tokenizer.padding_side = tokenizer.init_kwargs["padding_side"] = "right"
        part.use(tokenizer, tokenizers.length_limit(tokenizer, self.transformer), self._not_taken())
        if self.transformer is not None:
            self._check_id(int(part.source.tokens["input_ids"].max()))

    def _not_taken(self) -> frozenset[str]:
        """The keys of a tokenized batch for which forward has no argument."""
        parameters = inspect.signature(self._model.forward).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if takes_any or "input_ids" not in parameters:
            return frozenset()
        return frozenset({"attention_mask", "token_type_ids"} - parameters.keys())

    def _transform(self, size: int | None, mode: str) -> Any:
        """None leaves the images to their plain transform."""
        if self._keys.name or getattr(self.transformer, "name_or_path", None):
            processor = self._image_processor()
            if size:
                transforms.resize_processor(processor, size)
            if mode == "L":
                transforms.make_grey(processor)
            return transforms.Pixels(processor)
        found = transforms.timm_transform(self._model, size, mode)
        found = found or transforms.torchvision_transform(self._config, size, mode)
        self._notes.summary.append(
            "processor: the model's own transform"
            if found
            else "processor: the model names no transform, so images are normalised as for ImageNet"
        )
        return found
