"""What plain torch shows of a model in train mode. It is the judge of verify's findings."""

import copy
from functools import cached_property, lru_cache, partial

import torch
from torch import nn

from benchmarks._subject import tensors

#: What one pass leaves out by chance, as LayerDrop and a router do, another one reaches.
PASSES = 6
#: Adam damps a smaller gradient, where it would otherwise make up for any size.
EPSILON = 1e-8
LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class PlainRun:
    def __init__(self, subject):
        self.subject, self.model = subject, copy.deepcopy(subject.original).train()
        self.passes, self.has_nan = 0, False
        #: By path, the greatest magnitude of each called layer's output, and of each gradient.
        self.outputs, self.gradients = {}, {}
        self._inputs = []
        for path, layer in self.model.named_modules():
            layer.register_forward_hook(partial(self._see, path))
        self.step()
        feeding = _leaves(self._inputs)
        #: The layers that feed another one, and in which a fault would matter.
        self.hidden_layers = [
            path
            for path, layer in self.model.named_modules()
            if self._is_ordinary(path, layer) and layer.weight in feeding
        ]

    def _is_ordinary(self, path, layer):
        """Whether it has random weights that train, and no forward that may standardise them."""
        if all(type(layer).forward is not cls.forward for cls in LAYERS):
            return False
        trains = path in self.outputs and self.gradients.get(f"{path}.weight")
        return trains and not torch.equal(layer.weight[0].half(), layer.weight[-1].half())

    def _see(self, path, layer, args, output):
        if not self.passes and isinstance(layer, LAYERS):
            self._inputs += [each.grad_fn for each in tensors(args)]
        if filled := [each.detach() for each in tensors(output) if each.numel()]:
            _raise_to(self.outputs, path, filled[0])

    def step(self):
        """One backward pass. All but the first have a new random batch."""
        torch.manual_seed(self.passes)
        batch = self.subject.batch
        if self.passes:
            batch = {key: _redrawn(value) for key, value in batch.items()}
        self.model.zero_grad()
        output = self.model(**batch)
        self.passes += 1
        loss = getattr(output, "loss", None)  # a trainer takes a model's own
        ends = [each for each in tensors(output if loss is None else loss) if each.requires_grad]
        self.has_nan |= any(each.isnan().any() for each in ends)
        torch.autograd.backward(ends, [torch.randn_like(e) / e.numel() ** 0.5 for e in ends])
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if parameter.grad is not None and parameter.numel():
                _raise_to(self.gradients, name, parameter.grad)

    def bears_out(self, finding):
        """Only harm counts. That a size is beyond one of verify's bounds is no proof of any."""
        confirm = getattr(self, f"_{finding['check']}", None)
        if confirm is None or not confirm(finding):
            return False
        while self.passes < PASSES:
            self.step()
        return bool(confirm(finding))

    def _no_gradient(self, finding):
        """A finding that stands for several lists their layers, not their parameters."""
        names = (name for name, _ in self.model.named_parameters(remove_duplicate=False))
        still = {name for name in names if not self.gradients.get(name)}
        layers = {name.partition(".parametrizations.")[0] for name in still}
        layers |= {name.rpartition(".")[0] for name in still}
        return set(finding["paths"]) <= still | layers

    def _unobserved(self, finding):
        return self.outputs.keys().isdisjoint(finding["paths"])

    def _finite(self, _):
        return self.has_nan

    def _gain(self, finding):
        """Nothing is left of the weight in float16."""
        return "tensor" in finding and not self.model.get_parameter(finding["tensor"]).half().any()

    def _vanishing(self, _):
        """Some layer's whole output underflows in float16, and some weight all but stands still."""
        underflows = any(0 < peak < torch.finfo(torch.half).tiny for peak in self.outputs.values())
        weights = (peak for name, peak in self.gradients.items() if name.endswith("weight"))
        return underflows and any(0 < peak < EPSILON for peak in weights)

    def _gradient_vanishing(self, finding):
        return self.gradients.get(finding["tensor"], 0) < EPSILON

    def _gradient_exploding(self, finding):
        return self.gradients.get(finding["tensor"], 0) > torch.finfo(torch.half).max

    def _batch_mixing(self, _):
        return self._mixes_samples

    @cached_property
    def _mixes_samples(self):
        """Whether the first sample's output follows the others, without BatchNorm's statistics."""
        model, batch = copy.deepcopy(self.subject.original).train(), self.subject.batch
        for layer in model.modules():
            if "BatchNorm" in type(layer).__name__:
                layer.eval()
        torch.manual_seed(0)
        other = {key: torch.cat([each[:1], _redrawn(each)[1:]]) for key, each in batch.items()}
        firsts = []
        for each in (batch, batch, other):
            torch.manual_seed(0)
            with torch.no_grad():
                firsts.append(tensors(copy.deepcopy(model)(**copy.deepcopy(each)))[0][0])
        once, twice, changed = firsts
        return torch.equal(once, twice) and (changed - once).norm() > 1e-4 * once.norm()


plain_run = lru_cache(maxsize=1)(PlainRun)


def _leaves(steps):
    """The parameters behind these steps of a backward graph. It empties the list."""
    seen = set()
    while steps:
        if (step := steps.pop()) is not None and step not in seen:
            seen.add(step)
            steps += [earlier for earlier, _ in step.next_functions]
    return {step.variable for step in seen if hasattr(step, "variable")}


def _raise_to(peaks, key, tensor):
    peaks[key] = max(peaks.get(key, 0), float(tensor.to_dense().float().abs().max()))


def _redrawn(tensor):
    if tensor.is_floating_point():
        return torch.randn_like(tensor)
    return torch.randint_like(tensor, int(tensor.min()), int(tensor.max()) + 1)
