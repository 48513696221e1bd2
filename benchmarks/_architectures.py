"""A tiny model of every architecture in the installed transformers, timm and torchvision.

No model is treated by name: configs shrink by their fields, and batches follow from the forward's
arguments. Nothing is downloaded.
"""

import contextlib
import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import timm
import torch
import torchvision
import transformers
from torch import nn
from transformers.models.auto import modeling_auto

#: Few of timm's and torchvision's models can be made narrower.
MOST_PARAMETERS = {"transformers": 20_000_000, "timm": 30_000_000, "torchvision": 30_000_000}
BATCH, TOKENS, VOCABULARY = 2, 12, 128


@dataclass(frozen=True)
class Architecture:
    make: Callable[[], nn.Module]
    model: nn.Module
    #: The forward's keyword arguments. None if no guess ran.
    batch: dict | None


def names():
    """One for each model type of transformers, and each source file of timm and torchvision."""
    found = [f"transformers/{kind}" for kind in _model_classes()]
    found += [f"timm/{family}" for family in timm.list_modules()]
    return found + [f"torchvision/{family}" for family in _torchvision_families()]


def find(name):
    """The first version that runs on a guessed batch, or else the first that can be built."""
    library, _, kind = name.partition("/")
    versions = {"transformers": _transformers, "timm": _timm, "torchvision": _torchvision}[library]
    built = failure = None
    for make in versions(kind):
        try:
            _check_size(make, MOST_PARAMETERS[library])
            torch.manual_seed(0)
            model = make().eval()
        except Exception as error:
            failure = error
            continue
        built = built or Architecture(make, model, None)
        for batch in _batches(model):
            with contextlib.suppress(Exception), torch.no_grad():
                model(**copy.deepcopy(batch))
                return Architecture(make, model, batch)
    if built is None:
        raise failure
    return built


def _check_size(make, most):
    """On the meta device, and only until the model turns out too large."""
    sizes = {}

    def count(module, name, tensor):
        sizes[module, name] = 0 if tensor is None else tensor.numel()
        if sum(sizes.values()) > most:
            raise ValueError(f"it has more than {most:,} parameters")

    parameters = nn.modules.module.register_module_parameter_registration_hook(count)
    buffers = nn.modules.module.register_module_buffer_registration_hook(count)
    with parameters, buffers, torch.device("meta"):
        make()


# ---- transformers ----

_DEPTH = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|^(en|de)coder_layers$|(^|_)depth$")
_HEADS = re.compile(r"(^|_)heads?$")
_HEAD_WIDTH = re.compile(r"head_(dim|size)$|^(d_kv|d_head|kv_channels|dim_head)$")
_INNER = re.compile(r"intermediate|ffn|(^|_)d?_?ff($|_)|inner|mlp_(dim|size)|feed_?forward")
_WIDTH = re.compile(r"hidden|embed|embd|d_model|(^|_)dim$|width$|_rank$|projection")
_WIDTHS = re.compile(r"hidden_sizes|embed_dims?$|conv_dim|channels")
_CHANNELS = re.compile(r"num_filters|(base|latent|initial|decoder|fpn|mid)_channels?$")
_EXPERTS = re.compile(r"^(moe_)?(n|num)_(local_|routed_|zero_)?experts$")
_CHOSEN = re.compile(r"experts_per_tok|top_?k$|selected_experts|^moe_k$")
_ONE = re.compile(r"^(n_group|topk_group|first_k_dense_replace|num_dense_layers)$")
#: Some default configs leave out what their model needs.
_WHERE_UNSET = {"head_dim": 32, "num_key_value_heads": 1, "n_routed_experts": 4}
_WHERE_UNSET |= {"n_shared_experts": 1, "num_experts_per_tok": 2}


def _model_classes():
    return {
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_MAPPING_NAMES,
    }


def _transformers(kind):
    name = _model_classes()[kind]
    cls = getattr(transformers, name if isinstance(name, str) else name[0])
    default = transformers.CONFIG_MAPPING[kind]()
    for resize in (_fixed_width, partial(_fixed_width, head=128), _narrower, _same_width):
        yield partial(_from_config, cls, default, resize)


def _from_config(cls, default, resize):
    try:
        return cls(_shrunk(default, resize, fill=False))
    except TypeError:
        return cls(_shrunk(default, resize, fill=True))


def _fixed_width(key, value, head=32):
    """The widths differ from each other, so that a fan from the wrong axis shows."""
    if _HEADS.search(key):
        return min(value, 2)
    if _HEAD_WIDTH.search(key):
        return min(value, head)
    if _INNER.search(key):
        return min(value, 80)
    if _CHANNELS.search(key):
        return min(value, 32)
    return min(value, 2 * head) if _WIDTH.search(key) else value


def _narrower(key, value):
    """Heads keep their width, on which rotary sections and the like depend."""
    if _HEADS.search(key):
        return max(value // 8, 1)
    is_width = (_INNER.search(key) or _WIDTH.search(key)) and not _HEAD_WIDTH.search(key)
    return value // 8 if is_width and value >= 128 else value


def _same_width(key, value):
    return min(value, 80) if _INNER.search(key) else value


def _shrunk(config, resize, fill):
    config = copy.deepcopy(config)
    fields = vars(config)
    depths = {v for k, v in fields.items() if _DEPTH.search(k) and type(v) is int and v > 2}
    kept = {depth: _telling_layers(fields, depth) for depth in depths}
    for key, value in fields.items():
        if isinstance(value, transformers.PretrainedConfig):
            fields[key] = _shrunk(value, resize, fill)
        elif key == "backbone" and str(value).startswith("resnet"):
            fields[key] = "test_resnet"  # timm's smallest, with the same stages
        elif type(value) is int:
            is_depth = _DEPTH.search(key) and value in kept
            fields[key] = len(kept[value]) if is_depth else _shrunk_number(key, value, resize)
        elif isinstance(value, (list, tuple)):
            whole = all(type(each) is int for each in value)
            if whole and key in ("depth", "depths") and resize is _fixed_width:
                value = [min(each, 2) for each in value]
            elif whole and resize is _fixed_width and _WIDTHS.search(key):
                value = [each // 4 if each >= 64 else each for each in value]
            elif len(value) in kept and (len(value) > 5 or "layer" in key):
                value = [value[index] for index in kept[len(value)]]
            fields[key] = type(fields[key])(value)
    for key, number in _WHERE_UNSET.items() if fill else ():
        if fields.get(key, number) is None:
            fields[key] = number
    return config


def _telling_layers(fields, depth):
    """The first two layers, and the first of each other kind that the config lists."""
    lists = [v for v in fields.values() if isinstance(v, (list, tuple)) and len(v) == depth]
    kinds = [tuple(v[i] for v in lists if isinstance(v[i], str)) for i in range(depth)]
    return sorted({0, 1, *map(kinds.index, kinds)})


def _shrunk_number(key, value, resize):
    if re.search(r"vocab(ulary)?_size|codebook_size|hash_buckets", key):
        return min(value, VOCABULARY)
    if re.search(r"token_(id|index)$|^pad_ind", key):
        return value if value < VOCABULARY else VOCABULARY - 1 - value % 32
    if key == "max_position_embeddings":
        return min(value, 512)
    if key == "image_size" and resize is _fixed_width:
        return min(value, 64)
    if _EXPERTS.search(key):
        return min(value, 4)
    if _ONE.search(key):
        return min(value, 1)
    return min(value, 2) if _CHOSEN.search(key) else resize(key, value)


# ---- timm and torchvision ----

_SIZES = [
    "test",
    "zepto",
    "atto",
    "femto",
    "pico",
    "nano",
    "xxs",
    "micro",
    "mini",
    "tiny",
    "_t$",
    "_ti",
    "xs",
    "small",
    "_s$",
    "base",
]


def _small_first(names):
    def rank(name):
        word = next((i for i, size in enumerate(_SIZES) if re.search(size, name)), len(_SIZES))
        return word, [float(number) for number in re.findall(r"\d+", name)], name

    return sorted(names, key=rank)


def _timm(family):
    """An argument that a family does not take fails at once."""
    shallow = [{"depth": 2, "embed_dim": 96, "num_heads": 2}, {"depth": 2}, {"num_blocks": 2}]
    shallow += [{key: (1,) * n} for key in ("depths", "layers", "depth") for n in (4, 3)]
    for name in _small_first(timm.list_models(module=family))[:2]:
        make = partial(timm.create_model, name, num_classes=10, drop_rate=0.1)
        for smaller in (*shallow, {}):
            yield partial(make, img_size=64, **smaller)
            yield partial(make, **smaller)


def _torchvision_families():
    families = {}
    for name in torchvision.models.list_models(torchvision.models):
        module = torchvision.models.get_model_builder(name).__module__
        families.setdefault(module.rpartition(".")[2], []).append(name)
    return families


def _torchvision(family):
    for name in _small_first(_torchvision_families()[family])[:3]:
        yield partial(torchvision.models.get_model, name, num_classes=10)


# ---- batches ----


def _batches(model):
    arguments = list(inspect.signature(model.forward).parameters)
    generator = torch.Generator().manual_seed(0)
    floats = partial(torch.randn, generator=generator)
    if not isinstance(model, transformers.PreTrainedModel):
        channels, size, _ = getattr(model, "default_cfg", {}).get("input_size", (3, 224, 224))
        for side in (64, size, 299):
            yield {arguments[0]: floats(BATCH, channels, side, side)}
        return
    ids = torch.randint(4, 30, (BATCH, TOKENS), generator=generator)
    text = {key: ids for key in ("input_ids", "decoder_input_ids") if key in arguments}
    others = [{key: floats(shape)} for key, shape in _shapes(model.config) if key in arguments]
    yield from (text | other for other in others)
    if text:
        yield text
        yield text | {"attention_mask": torch.ones_like(ids)}
    yield from others if text else ()


def _shapes(config):
    def field(*keys, default):
        parts = (getattr(config, f"{part}_config", None) for part in ("vision", "audio", "encoder"))
        values = [getattr(part, key, None) for part in (*parts, config) for key in keys]
        return next((value for value in values if value), default)

    size = field("image_size", default=64)
    size = tuple(size) if isinstance(size, (list, tuple)) else (size, size)
    image = (field("num_channels", default=3), *size)
    frames = field("num_frames", "frames_per_clip", default=2)
    bins = field("num_mel_bins", "input_feat_per_channel", "feature_size", default=80)
    width = field("feature_projection_input_dim", default=bins)
    yield "pixel_values", (BATCH, *image)
    yield "pixel_values", (BATCH, frames, *image)
    yield "pixel_values_videos", (BATCH, frames, *image)
    yield "input_values", (BATCH, 4000)
    yield "input_values", (BATCH, 1, 4000)
    yield "input_features", (BATCH, 64, width)
    yield "input_features", (BATCH, bins, 2 * field("max_source_positions", default=32))
