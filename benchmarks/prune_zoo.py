"""Which models of the zoo a cut gets right, beside torchvision's `create_feature_extractor`.

Both are held to hooks on an untouched copy: values in both modes at two batch shapes, and
gradients. Ours must also pass in double precision and after pickling.
"""

import copy
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torchvision.models.feature_extraction import create_feature_extractor

from benchmarks._harness import Row
from tests.cuts import assert_close, awake, gradients, hooked, judge, tensors
from tests.zoo import ZOO


def verdict(check, *args):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            check(*args)
    except AssertionError:
        return "wrong"
    except Exception:
        return "fails"
    return "ok"


def fetched(model, batches, fetches):
    for fetch in fetches:
        judge(model, batches, fetch)


class SeededDraws(TorchDispatchMode):
    """Seeds each draw alike. The extractor has no module calls left to reseed at."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded in func.tags:
            torch.default_generator.manual_seed(0)
        return func(*args, **(kwargs or {}))


def extracted(original, batches, fetches):
    for fetch in filter(None, fetches):
        names = fetch if isinstance(fetch, list) else [fetch]
        nodes = {name.partition(":")[0]: name for name in names}
        try:
            extractor = create_feature_extractor(copy.deepcopy(original), nodes)
        except AssertionError as error:
            raise RuntimeError("it cannot trace this model") from error
        model = copy.deepcopy(original)
        for batch in batches:
            for training in (False, True):
                with SeededDraws():
                    expected = hooked(model.train(training), batch, names)
                    output = extractor.train(training)(**copy.deepcopy(batch))
                got = [output[name] for name in names]
                assert_close(tensors(got), tensors(expected))
            theirs = gradients(model, expected)
            for name, gradient in gradients(extractor, got).items():
                if theirs.get(name) is not None:
                    assert_close(gradient, theirs[name])


def run():
    table = []
    print(f"  {'model':<22}{'fetch':<8}{'feed':<8}torchvision")
    for name, entry in ZOO.items():
        torch.manual_seed(0)
        model, batches = awake(entry.make()), [entry.batch(), entry.batch(1)]
        row = (
            verdict(fetched, model, batches, entry.fetches),
            verdict(judge, model, batches, entry.fetches[0], entry.feed),
            verdict(extracted, model, batches, entry.fetches),
        )
        print(f"  {name:<22}{row[0]:<8}{row[1]:<8}{row[2]}", flush=True)
        table.append(row)
    fetches, feeds, theirs = zip(*table, strict=True)
    yield Row("models whose fetches pass", fetches.count("ok"), at_least=len(ZOO))
    yield Row("models whose feed passes", feeds.count("ok"), at_least=len(ZOO))
    detail = f"silently wrong on {theirs.count('wrong')}; it has no feeds"
    yield Row("models whose fetches pass with torchvision", theirs.count("ok"), detail=detail)
