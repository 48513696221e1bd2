"""What plain torch shows of a model in train mode. It is the judge of verify's findings."""

import copy
from functools import cached_property, lru_cache

import torch

from benchmarks._subject import tensors

#: What one pass leaves out by chance, as LayerDrop and a router do, another one reaches.
PASSES = 6


class PlainRun:
    def __init__(self, subject):
        self.subject, self.model = subject, copy.deepcopy(subject.original).train()
        self.passes, self.finite = 0, True
        #: The paths of the layers that were called, and the parameters whose gradient was not zero.
        self.called, self.moved = set(), set()
        for path, layer in self.model.named_modules():
            layer.register_forward_pre_hook(lambda *_, path=path: self.called.add(path))

    def step(self):
        torch.manual_seed(self.passes)
        batch = self.subject.batch
        if self.passes:
            batch = {key: _redrawn(value) for key, value in batch.items()}
        self.passes += 1
        self.model.zero_grad()
        output = self.model(**batch)
        loss = getattr(output, "loss", None)  # a trainer takes a model's own
        ends = [each for each in tensors(output if loss is None else loss) if each.requires_grad]
        self.finite &= not any(each.isnan().any() for each in ends)
        torch.autograd.backward(ends, [torch.randn_like(each) for each in ends])
        for name, parameter in self.model.named_parameters(remove_duplicate=False):
            if parameter.grad is not None and parameter.grad.any():
                self.moved.add(name)

    @cached_property
    def whole(self):
        while self.passes < PASSES:
            self.step()
        return self

    def bears_out(self, finding):
        """Only facts count. That a size is beyond one of verify's bounds is no such fact."""
        check, paths = finding["check"], finding.get("paths", ())
        if check == "no_gradient":
            return self.whole.moved.isdisjoint(paths)
        if check == "unobserved":
            return self.whole.called.isdisjoint(paths)
        return check == "finite" and not self.whole.finite


plain_run = lru_cache(maxsize=1)(PlainRun)


def _redrawn(tensor):
    if tensor.is_floating_point():
        return torch.randn_like(tensor)
    return torch.randint_like(tensor, int(tensor.min()), int(tensor.max()) + 1)
