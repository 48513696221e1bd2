"""Verify's quality: no false alarm on healthy models, and planted faults named first."""

import pytest
import torch

import trainprep
from tests.faults import FAULTS, PRETRAINED, healthy, pretrained, verified
from tests.helpers import record
from tests.zoo import ZOO

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("name", ZOO)
def test_a_healthy_model_draws_no_alarm(name, seed):
    found = healthy(name, seed)["findings"]
    assert [each["message"] for each in found if each["check"] != "unobserved"] == []


@pytest.mark.pretrained
@pytest.mark.parametrize("name", PRETRAINED)
def test_a_pretrained_model_draws_no_alarm(name):
    assert pretrained(name)["findings"] == []


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_planted_fault_is_named_first(fault):
    assert fault.first_finding() == fault.expected


@pytest.mark.parametrize(
    "name",
    ["rexnet_100", "nf_resnet26", "edgenext_xx_small", "gmlp_ti16_224", "cait_xxs24_224"],
)
def test_deliberately_odd_initialisations_draw_no_alarm(name):
    import timm

    options = {"img_size": 64} if "224" in name else {}
    model = timm.create_model(name, num_classes=10, **options)
    assert verified(model, torch.randn(4, 3, 64, 64), batches=1)["findings"] == []


def test_a_norm_may_lift_a_tiny_embedding():
    from transformers import RwkvConfig, RwkvModel

    model = RwkvModel(RwkvConfig(vocab_size=100, hidden_size=32, num_hidden_layers=3))
    assert verified(model, torch.randint(100, (2, 9)))["findings"] == []


def test_a_fresh_resnet_is_probed_in_the_mode_that_will_train():
    import torchvision

    model, x = torchvision.models.resnet50(), torch.randn(4, 3, 64, 64)
    options = {"backward": False, "rules": {"logits": {"path": "fc", "max": 10}}}
    assert verified(model, x, **options)["status"] == "passed"
    assert verified(model.eval(), x, **options)["status"] == "failed"


@pytest.mark.parametrize(
    ("name", "fetch", "dropped"),
    [("resnet18", "layer2.0.bn1", "layer3"), ("llama", "model.layers.1", "lm_head")],
)
def test_after_a_cut_the_fetch_and_the_head_are_seen_and_the_rest_is_not(name, fetch, dropped):
    stages = {
        "prune": {"fetch": fetch},
        "head": {"out_features": 3},
        "verify": {"rules": {"fetched": {"path": f"re:{fetch}", "max": 1000}}},
    }
    result = trainprep.prepare({"stages": stages}, ZOO[name].make(), ZOO[name].batch())
    checked = record(result.manifest, "verify")
    paths = [layer["path"] for layer in checked["details"]["layers"]]
    assert paths.count(fetch) == 1 and "task_head" in paths
    assert not any(path.startswith(dropped) for path in paths)
    assert checked["findings"] == []


def test_after_a_cut_a_dead_activation_still_cuts_the_signal_off():
    model = ZOO["resnet18"].make()
    model.bn1.bias.data.fill_(-100)
    stages = {"prune": {"fetch": "layer2"}, "verify": {}}
    with pytest.raises(trainprep.CheckFailed, match="relu: the output is zero"):
        trainprep.prepare({"stages": stages}, model, ZOO["resnet18"].batch())


@pytest.mark.parametrize("feed_only", [False, True])
def test_a_fed_model_is_verified(feed_only):
    stages = {"prune": {"feed": "layer1", "fetch": "layer3", "feed_only": feed_only}, "verify": {}}
    model, batch = ZOO["resnet18"].make(), ZOO["resnet18"].batch()
    checked = record(trainprep.prepare({"stages": stages}, model, batch).manifest, "verify")
    main = [layer["path"] for layer in checked["details"]["layers"] if layer["main"]]
    assert {"layer2", "layer3"} <= set(main) and "layer2.0.conv1" not in main
    assert checked["findings"] == []
