"""Small models and recipes for the tests of adapters."""

from collections import OrderedDict

import torch
from torch import nn

import trainprep

HERE = "tests.stages.lora_parts"
INPUTS = {"x": {"shape": [8, 4]}}
IDS = torch.arange(10).view(2, 5)


class Net(nn.Module):
    """PEFT would take `fc` for a suffix of `block.fc`."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 16)
        layers = OrderedDict(act=nn.Tanh(), fc=nn.Linear(16, 16), norm=nn.LayerNorm(16))
        self.block = nn.Sequential(layers)
        self.fc = nn.Linear(16, 3)

    def forward(self, x):
        return self.fc(self.block(self.stem(x)))


def wrapped(**more):
    """As a user wraps it."""
    import peft

    return peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["stem", "block.fc"], **more))


def decoder(layers=2):
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"n_embd": 8, "n_head": 2, "n_layer": layers, "n_positions": 8, "vocab_size": 12}
    return GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def lora(**rule):
    return {"rules": {"all": rule}}


def prepared(model, **stages):
    return trainprep.prepare({"seed": 0, "inputs": INPUTS, "stages": stages}, model)


def adapted(model):
    return [name for name, module in model.named_modules() if hasattr(module, "lora_A")]


def trainable(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}
