"""What the tests of the init stage share."""

import math

import torch
from scipy import stats

import trainprep
from tests.helpers import record


def run(model, *, inputs=None, seed=0, strict=False, loaded=None, **rules):
    """Run an init stage with these rules on `model`, and return its record."""
    build = {} if loaded is None else {"loaded": loaded}
    recipe = {"seed": seed, "stages": {"build": build, "init": {"strict": strict, "rules": rules}}}
    return record(trainprep.prepare(recipe, model, inputs).manifest, "init")


def changes(stage):
    return {change["path"]: change for change in stage["changes"]}


def checks(stage):
    return [found["check"] for found in stage["findings"]]


def snapshot(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def differing(model, before):
    return [name for name, t in model.state_dict().items() if not torch.equal(t, before[name])]


def assert_follows(tensor, distribution, label=""):
    """Mean and spread within 5.5 standard errors, and a Kolmogorov-Smirnov test of a sample."""
    values = tensor.detach().flatten().double()
    error = 5.5 * distribution.std() / math.sqrt(len(values))
    assert abs(values.mean() - distribution.mean()) < error, label
    assert (
        abs((values - distribution.mean()).square().mean().sqrt() - distribution.std()) < error
    ), label
    sample = values[:: 1 + len(values) // 20_000].numpy()
    assert stats.kstest(sample, distribution.cdf, method="asymp").pvalue > 1e-7, label


def assert_normal(tensor, std, label=""):
    assert_follows(tensor, stats.norm(0, std), label)


def assert_orthogonal(matrix, gain=1.0):
    matrix = matrix.detach().flatten(1).double()
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    torch.testing.assert_close(gram, gain**2 * torch.eye(len(gram)).double(), atol=1e-4, rtol=0)
