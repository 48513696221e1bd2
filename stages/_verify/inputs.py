"""Inputs that are not what the model expects: in their scale, or in their padding."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from trainprep.core._errors import listing, number
from trainprep.core._trace.compare import difference
from trainprep.stages._verify.findings import Fault, Tier, named
from trainprep.stages._verify.rerun import Rerun
from trainprep.stages._verify.statistics import measure
from trainprep.stages._verify.survey import Survey

#: A root mean square. Pixels from 0 to 255 are above it, and log-mel features below.
LARGE_INPUT = 25.0


def check_scale(survey: Survey) -> Iterator[Fault]:
    """It is read at the first layer with weights, as a model may scale its input itself."""
    if survey.constant_input or survey.first_invalid is not None:
        return
    for call in survey.calls:
        value, size = call.value, call.input.rms
        multiplies = call.layer.multiplies or "rnn" in call.layer.families
        if not (multiplies and value and value.depth == 1 and size > LARGE_INPUT):
            continue
        if any(seen.rms > LARGE_INPUT for seen in measure(survey.batch.tensors())):
            node, name = call.layer.node, survey.flow.input_names.get(value.source)
            text = f"the input{f' {name!r}' if name else ''} reaches {named(node)} with a root "
            text += f"mean square of {number(size)} (bound {LARGE_INPUT:g})"
            cause = "data that is not normalised, such as pixels from 0 to 255. Scale it to a "
            cause += "mean near 0 and a std near 1"
            yield Fault("input_scale", Tier.CAUSE, node, -1, text, cause, size, LARGE_INPUT)


def check_padding(survey: Survey, rerun: Rerun) -> Iterator[Fault]:
    """A decoder's classifier reads the last token that is not its `pad_token_id`, mask or not."""
    batch, output = survey.padded, survey.prediction
    configs = (vars(node.value).get("config") for node in survey.tree.modules)
    expected = [config.pad_token_id for config in configs if hasattr(config, "pad_token_id")]
    if batch is None or not expected or output is None or output.ndim > 2:
        return
    ids, is_pad = batch.kwargs.get("input_ids"), batch.kwargs["attention_mask"] == 0
    if not isinstance(ids, Tensor) or ids.shape != is_pad.shape or is_pad.all():
        return
    pad = next((each for each in expected if isinstance(each, int)), None)
    used = ids[is_pad].unique().tolist()
    if used == [pad]:
        return
    other = pad if pad is not None and pad >= 0 else int(ids[~is_pad].median())
    repadded = replace(batch, kwargs=batch.kwargs | {"input_ids": torch.where(is_pad, other, ids)})
    if (pair := rerun.pair(batch, repadded)) and difference(*pair):
        text = f"the batch pads with {listing(map(str, used), 3)}, but config.pad_token_id is "
        text += f"{'unset' if pad is None else pad}, and the output depends on the padding"
        cause = "a classifier that finds the last token by that id, not by the mask. Set "
        cause += f"config.pad_token_id to {used[0]}, as the tokenizer has it"
        yield Fault("pad_token", Tier.CAUSE, survey.tree.root, -1, text, cause, used[0], pad)
