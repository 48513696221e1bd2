import functools
import pickle

import pytest
import torch

import trainprep
from tests.helpers import python, record
from tests.pipeline.training_parts import FIT, HERE, SPLITS, Result, net, points, same
from trainprep._cli import main

OWN = "tests.pipeline.training_modules"
INIT = {"rules": {"all": {"type": "linear", "scheme": "kaiming_normal"}}}
NOISY = {**FIT, "model": {"_target_": f"{HERE}.net", "dropout": 0.3}}


@pytest.fixture
def run(tmp_path, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield functools.partial(Result, tmp_path)
    assert not list((tmp_path / "cwd").iterdir())


def files(result):
    found = (path for path in result.directory.rglob("*") if path.is_file())
    return {str(p.relative_to(result.directory)) for p in found if p.parent.name != ".hydra"}


def test_a_resume_with_a_new_limit_says_if_it_took_no_step(run):
    stopped = run({**FIT, "trainer": {"max_epochs": 1, "max_steps": 1}})

    def resumed(**trainer):
        result = run({**FIT, "trainer": trainer, "ckpt_path": str(stopped.directory)})
        training = result.job()["training"]
        return training["steps"] > 1, "no step was taken" in str(training["warnings"])

    assert resumed(max_epochs=1) == (False, True)
    assert resumed(max_epochs=2) == (True, False)
    assert resumed(max_epochs=1, max_steps=1) == (False, False)


def test_prep_runs_only_the_stages_and_is_quiet(run, capfd, recwarn):
    result = run({**FIT, "data": {"_target_": f"{HERE}.ending", "how": "raise"}}, "mode=prep")
    assert result.metrics == {}
    assert files(result) == {"manifest.json", "recipe.yaml", "model.safetensors", "report.html"}
    assert capfd.readouterr().err == "" and not recwarn.list


def test_fit_saves_the_trained_weights_a_checkpoint_and_a_log(run, capfd, recwarn):
    result = run({**FIT, "data": SPLITS, "stages": {"init": INIT, "verify": {}}})
    x, y = points().tensors
    model = net().eval()
    model.load_state_dict(result.weights())
    accuracy = (model(x).argmax(1) == y).float().mean().item()
    assert (
        result.metrics["val_accuracy"] == pytest.approx(accuracy) and accuracy > 0.7
    )  # chance is a third
    assert {"checkpoints/last.ckpt", "logs/metrics.csv"} < files(result)
    assert len([row for row in result.rows("logs/metrics.csv") if row["train_loss"]]) == 2
    assert record(result.job(), "verify")["details"]["loss"] == "task"
    loaded = trainprep.load(result.directory / "checkpoints/last.ckpt", trust=True)
    assert same(loaded.state_dict(), result.weights())
    out, err = capfd.readouterr()
    assert err == "" and "\r" not in out and "it/s" not in out and not recwarn.list


def test_a_terminal_gets_a_progress_bar(run, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert run(FIT).status == 0
    assert "Epoch" in capsys.readouterr().out


def test_metrics_describe_the_saved_weights_when_max_steps_ends_an_epoch_early(run):
    result = run({**FIT, "data": SPLITS, "trainer": {"max_steps": 4}})
    model, (x, y) = net().eval(), points().tensors
    model.load_state_dict(result.weights())
    loss = torch.nn.functional.cross_entropy(model(x), y).item()
    assert result.metrics["val_loss"] == pytest.approx(loss, rel=1e-5)
    assert torch.load(result.directory / "checkpoints/last.ckpt")["global_step"] == 4


@pytest.mark.parametrize(
    "data",
    [
        {"_target_": f"{HERE}.points"},
        {"_target_": f"{HERE}.own_order"},
        {"_target_": f"{HERE}.own_order", "workers": 1},
        {"_target_": f"{HERE}.one_shot"},
        {"_target_": f"{OWN}.StandaloneData"},
    ],
    ids=["dataset", "own generator", "persistent workers", "one-shot", "datamodule"],
)
def test_training_is_bit_identical_with_verify_on_and_off(run, data):
    recipe = {**NOISY, "data": data, "stages": {"init": INIT, "verify": {"batches": 3}}}
    assert same(run(recipe).weights(), run(recipe, "stages.verify=null").weights())


def test_the_seed_decides_the_order_and_the_callers_random_state_does_not(run):
    recipe = {**FIT, "stages": {"build": {"weights": None}}}
    start = run(recipe, "mode=prep").directory / "model.safetensors"
    first = run(recipe, f"stages.build.weights={start}").weights()
    torch.manual_seed(99)
    assert same(first, run(recipe, f"stages.build.weights={start}").weights())
    assert not same(first, run(recipe, f"stages.build.weights={start}", "seed=1").weights())


@pytest.mark.parametrize("inside", ["", "/checkpoints/last.ckpt"])
def test_a_resumed_run_ends_where_an_unbroken_one_does(run, inside):
    stages = {"init": INIT, "prune": {"fetch": "drop"}, "head": {"out_features": 3}, "verify": {}}
    scheduler = {"name": "StepLR", "step_size": 1, "gamma": 0.5}
    recipe = {**NOISY, "stages": stages, "scheduler": scheduler}
    half = run(recipe)
    resumed = run(recipe, "trainer.max_epochs=4", f"ckpt_path={half.directory}{inside}")
    assert same(resumed.weights(), run(recipe, "trainer.max_epochs=4").weights())
    assert resumed.job()["training"]["steps"] == 12


def test_a_resume_in_double_precision_rounds_nothing(run):
    recipe = {**NOISY, "trainer": {"max_epochs": 1, "precision": "64-true"}}
    resumed = run(recipe, "trainer.max_epochs=2", f"ckpt_path={run(recipe).directory}")
    assert same(resumed.weights(), run(recipe, "trainer.max_epochs=2").weights())


def test_a_resume_in_place_keeps_the_log_and_says_that_the_rate_is_the_checkpoints(run):
    first = run(FIT)
    log = (first.directory / "logs/metrics.csv").read_text()
    overrides = [f"{key}={first.directory}" for key in ("ckpt_path", "hydra.run.dir")]
    file = str(first.directory.with_suffix(".yaml"))
    assert main([file, *overrides, "trainer.max_epochs=3", "optimizer.lr=1"]) == 0
    assert (first.directory / "logs/metrics.csv").read_text() == log
    assert [row["epoch"] for row in first.rows("logs/resume1/metrics.csv")] == ["2"]
    assert "optimizer" in first.job()["training"]["warnings"][0]


def test_prep_with_a_checkpoint_saves_its_weights(run):
    trained = run({**FIT, "stages": {"init": INIT}})
    again = run({**FIT, "stages": {"init": INIT}}, "mode=prep", f"ckpt_path={trained.directory}")
    assert same(again.weights(), trained.weights())


def test_a_damaged_checkpoint_is_a_mistake(run, tmp_path):
    whole = (run(FIT).directory / "checkpoints/last.ckpt").read_bytes()
    (tmp_path / "cut.ckpt").write_bytes(whole[: len(whole) // 2])
    assert run(FIT, f"ckpt_path={tmp_path}/cut.ckpt").mistake.startswith("ckpt_path:")


def test_a_checkpoint_of_another_model_is_a_mistake(run):
    other = run(FIT, "+model.outputs=5").directory
    assert run(FIT, f"ckpt_path={other}").mistake.startswith("ckpt_path:")


def test_a_resume_with_other_optimizer_groups_is_a_mistake(run):
    other = run(FIT, "+optimizer.groups.head={path:fc,lr:0.1}").directory
    assert run(FIT, f"ckpt_path={other}").mistake.startswith("ckpt_path:")


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_own_callbacks_by_name_write_checkpoints_without_an_equals_sign(run, package):
    saver = {"_target_": f"{package}.callbacks.ModelCheckpoint", "save_top_k": -1}
    result = run({**FIT, "trainer": {"max_epochs": 2, "callbacks": {"all": saver, "off": None}}})
    saved = {name for name in files(result) if name.endswith(".ckpt")}
    assert saved == {"checkpoints/epoch_0-step_3.ckpt", "checkpoints/epoch_1-step_6.ckpt"}


@pytest.mark.parametrize(
    ("form", "task"),
    [
        ("tuple", "Classification"),
        ("loss first", {"name": "classification", "label_smoothing": 0.1}),
        ("dict", {"_target_": "torch.nn.CrossEntropyLoss"}),
        ("dict", {"_target_": "torch.nn.functional.cross_entropy"}),
        ("named", {"_target_": "trainprep.tasks.Classification", "output": "scores"}),
    ],
)
def test_spellings_of_a_task_and_forms_of_output(run, form, task):
    model = {"_target_": f"{HERE}.Wrapped", "form": form}
    assert run({**FIT, "model": model, "task": task}).metrics["train_loss"] < 0.8  # from 1.1


def test_regression_learns_a_flat_target(run):
    overrides = ["task=regression", "+model.outputs=1", "+data.values=true", "trainer.max_epochs=8"]
    assert run(FIT, *overrides).metrics["train_loss"] < 0.2


def test_a_language_model_learns_the_packaged_tokens(run):
    config = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 32}
    model = {
        "_target_": "transformers.GPT2LMHeadModel",
        "config": {"_target_": "transformers.GPT2Config", **config},
    }
    recipe = {**FIT, "model": model, "stages": {"verify": {}}}
    metrics = run(recipe, "task=causal_lm", "data=tokens", "optimizer.lr=0.01").metrics
    assert 0.8 < metrics["val_accuracy"] < 0.95  # a tenth of the tokens is noise


def test_the_example_network_learns_the_packaged_images(run):
    overrides = ["model=example", "data=images", "data.size=8", "optimizer.lr=0.01"]
    assert run(FIT, *overrides).metrics["val_accuracy"] > 0.9


@pytest.mark.parametrize("source", ["records", "record_loader"])
def test_batch_maps_a_dicts_keys(run, source):
    batch = {"inputs": {"input": "point"}, "target": "answer"}
    recipe = {**FIT, "data": {"_target_": f"{HERE}.{source}"}, "batch": batch}
    assert run({**recipe, "stages": {"verify": {}}}).metrics["train_accuracy"] > 0.7
    assert "Did you mean 'answer'" in run(recipe, "batch.target=answers").mistake


def test_a_last_batch_of_one_sample_does_not_stop_batchnorm(run):
    assert run(FIT, "+data.samples=33").job()["training"]["steps"] == 2


def test_training_on_cached_features(run):
    recipe = {
        **FIT,
        "inputs": {"input": {"shape": [8, 4]}},
        "data": {"_target_": f"{HERE}.points", "width": 16},
        "stages": {"prune": {"feed": "act", "feed_only": True}, "verify": {}},
    }
    result = run(recipe, "trainer.max_epochs=10")
    assert result.metrics["train_accuracy"] > 0.85
    assert result.weights().keys() == {"fc.weight", "fc.bias"}
    for only in ("true", "false"):  # the original inputs, in place of features
        overrides = ["data.width=4", f"stages.prune.feed_only={only}"]
        assert run(recipe, *overrides).mistake.startswith("data:")


@pytest.mark.parametrize("model", ["Standalone", "Unified", "factory"])
@pytest.mark.parametrize("data", ["StandaloneData", "UnifiedData"])
def test_a_users_module_and_datamodule_of_either_package(run, model, data):
    from tests.pipeline.training_modules import calls

    calls.clear()
    own = {"model": {"_target_": f"{OWN}.{model}"}, "data": {"_target_": f"{OWN}.{data}"}}
    stages = {"init": INIT, "verify": {}}
    result = run({**own, "mode": "fit", "stages": stages, "trainer": {"max_epochs": 2}})
    assert result.metrics["own_loss"] < 0.7 and "body.fc.weight" in result.weights()
    assert calls == ["prepare_data", "setup"]


def test_a_users_module_may_build_late_and_bring_its_data(run):
    recipe = {"model": {"_target_": f"{OWN}.Late"}, "stages": {"init": INIT, "verify": {}}}
    assert run(recipe, "mode=fit").metrics["own_loss"] < 0.8
    assert "body.fc.weight" in run(recipe).weights()


def test_the_recipes_optimizer_replaces_a_modules_own(run):
    recipe = {**FIT, "model": {"_target_": f"{OWN}.Standalone"}, "task": None}
    before, after = run(recipe, "mode=prep").weights(), run(recipe, "optimizer.lr=0").weights()
    assert torch.equal(before["body.fc.weight"], after["body.fc.weight"])
    assert run(recipe, "optimizer=null", "scheduler=cosine").mistake.startswith("scheduler:")


def test_a_lightning_module_as_the_task_gets_the_network(run):
    result = run({**FIT, "task": {"_target_": f"{OWN}.Standalone"}, "stages": {"init": INIT}})
    assert result.metrics["own_loss"] < 0.8 and "fc.weight" in result.weights()


@pytest.mark.parametrize("package", ["pytorch_lightning", "lightning.pytorch"])
def test_the_packaged_module_pickles(package):
    from trainprep._recipe.training import BatchLayout
    from trainprep._training.modules import TaskModule
    from trainprep._training.packages import bound
    from trainprep.tasks import Regression

    module = bound(TaskModule, package)(Regression(), BatchLayout())
    module.net = net()
    copied = pickle.loads(pickle.dumps(module))
    assert type(copied) is type(module) and same(copied.state_dict(), module.state_dict())


@pytest.mark.parametrize(
    ("overrides", "start", "says"),
    [
        (["trainer.precision=17"], "trainer.precision:", "17"),
        (["trainer.strategy=dpp"], "trainer.strategy:", "dpp"),
        (["trainer.max_epochs=many"], "trainer.max_epochs:", "many"),
        (["trainer.max_epochs=1.5"], "trainer.max_epochs:", "1.5"),
        (["trainer.accumulate_grad_batches=0"], "trainer.accumulate_grad_batches:", "0"),
        (
            ["+trainer.val_check_interval=99", "data=digits"],
            "trainer.val_check_interval:",
            "val_check_interval",
        ),
        (["+trainer.callbacks=[{patience:3}]"], "trainer.callbacks:", "_target_"),
        (["+model.outputs=2"], "task:", "2 classes"),
        (["task=regression"], "task:", "[32, 3] does not fit the target [32]"),
        (["+data.width=5"], "data:", "float32[32, 5]"),
        (["+data.samples=0"], "data:", "no training samples"),
        ([f"data._target_={HERE}.own_order", "batch.size=8"], "batch.size:", "DataLoader"),
        (["data._target_=builtins.object"], "data._target_:", "object"),
        ([f"model._target_={OWN}.Standalone"], "task:", "its own steps"),
        ([f"model._target_={OWN}.factory"], "task:", "its own steps"),
        (["task=null"], "task:", "classification"),
    ],
)
def test_mistakes_name_their_key(run, overrides, start, says):
    mistake = run(FIT, *overrides).mistake
    assert mistake.startswith(start) and says in mistake


@pytest.mark.skipif(torch.cuda.is_available() or torch.mps.is_available(), reason="has a GPU")
@pytest.mark.parametrize("mode", ["prep", "fit"])
def test_an_absent_gpu_is_a_mistake_and_auto_is_not(run, mode):
    assert "no such GPU" in run(FIT, f"mode={mode}", "trainer.accelerator=gpu").mistake
    assert run(FIT, f"mode={mode}", "trainer.accelerator=auto").status == 0


@pytest.mark.gpu
def test_fit_on_a_gpu(run):
    recipe = {**FIT, "stages": {"init": INIT, "verify": {}}}
    assert run(recipe, "trainer.accelerator=gpu").metrics["train_accuracy"] > 0.7


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true", "64"])
def test_other_precisions_train(run, precision):
    recipe = {**FIT, "stages": {"verify": {}}}
    assert run(recipe, f"trainer.precision={precision}").metrics["train_accuracy"] > 0.7


def test_a_trainers_process_wide_settings_are_undone(run):
    assert run(FIT, "+trainer.deterministic=true").status == 0
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.slow
def test_fit_without_data_or_task_is_reported_without_lightning(tmp_path):
    code = (
        "import sys; from trainprep._cli import main\n"
        "status = main(['mode=fit', '+optimizer.momentun=1'])\n"
        "print(status, sorted(sys.modules.keys() & {'lightning', 'pytorch_lightning'}))"
    )
    done = python("-c", code, cwd=tmp_path, fresh=True)
    assert done.stdout.splitlines()[1:] == ["2 []"]
    assert all(key in done.stderr for key in ("task: is", "data: is", "optimizer.momentun:"))
