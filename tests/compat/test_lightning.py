"""What `_compat/lightning.py` assumes of Lightning. A failure here means that Lightning changed."""

import functools
import importlib
import inspect
import operator
import re
import signal
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.pipeline.lightning_parts import QUIET, Steps, loader
from trainprep._compat import lightning as compat

pytestmark = pytest.mark.filterwarnings("ignore:::(pytorch_)?lightning")


@pytest.fixture(params=["pytorch_lightning", "lightning.pytorch"])
def pl(request):
    return importlib.import_module(request.param)


def test_lightnings_own_hooks_are_told_from_a_users(pl):
    class Own(pl.LightningModule):
        def setup(self, stage):
            pass

    for owner in (Own, Own()):
        assert compat.overrides(owner, "setup") and not compat.is_default_hook(owner, "setup")
        for hook in ("forward", "configure_model", "configure_optimizers", "train_dataloader"):
            assert compat.is_default_hook(owner, hook) and not compat.overrides(owner, hook)
    assert not compat.overrides(None, "setup") and not compat.is_default_hook(None, "setup")
    data = pl.LightningDataModule.from_datasets(val_dataset=TensorDataset(torch.ones(2)))
    assert compat.overrides(data, "val_dataloader")
    assert not compat.overrides(data, "train_dataloader")


def test_the_trainers_arguments_are_read_from_its_source(pl):
    assert compat.trainer_arguments() == list(inspect.signature(pl.Trainer).parameters)


def test_a_wrapped_method_comes_back_and_the_optimizers_wrappers_are_the_modules(pl):
    seen = []

    class Own(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.automatic_optimization = torch.nn.Linear(1, 1), False

        def training_step(self, batch):
            (wrapper,) = compat.optimizer_wrappers(self.trainer)
            with compat.wrapped(wrapper, "step", lambda step: seen.append(self.global_step)):
                self.optimizers().step()
            self.optimizers().step()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    pl.Trainer(**{**QUIET, "max_epochs": 1}).fit(Own(), DataLoader(torch.ones(2)))
    assert seen == [0, 1]


def module_of(pl, **hooks):
    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.seen = torch.nn.Linear(1, 1), {}

        def training_step(self, batch, index):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

        def train_dataloader(self):
            return DataLoader(torch.ones(2, 1))

    return type("Module", (Module,), hooks)()


def trainer_of(pl, **options):
    return pl.Trainer(**{**QUIET, "max_steps": 1, **options})


def test_saved_hyperparameters_have_these_names(pl):
    class Saving(pl.LightningModule):
        def __init__(self, rate=1):
            super().__init__()
            self.save_hyperparameters()

    holders = {name for name, value in vars(Saving()).items() if value == {"rate": 1}}
    assert holders == compat.SAVED_HYPERPARAMETERS


def test_what_a_fit_knows_before_it_starts(pl, tmp_path):
    def setup(self, stage):
        source = compat.loader_source(self.trainer)
        assert source.is_module() and source.is_defined()
        self.seen = {
            "source": (source.instance, source.name),
            "path": compat.coming_checkpoint_path(self.trainer),
            "batch": compat.transferred(self, torch.ones(()), torch.device("cpu")).item(),
        }

    module = module_of(
        pl,
        setup=setup,
        on_before_batch_transfer=lambda self, batch, index: batch + 1,
        on_after_batch_transfer=lambda self, batch, index: batch * 3,
    )
    assert not compat.has_trainer(module)
    (trainer := trainer_of(pl)).fit(module)
    assert compat.has_trainer(module)
    assert module.seen == {"source": (module, "train_dataloader"), "path": None, "batch": 6}
    trainer.save_checkpoint(path := str(tmp_path / "last.ckpt"))
    trainer_of(pl).fit(module, ckpt_path=path)
    assert module.seen["path"] == path


@pytest.mark.parametrize("validates", [False, True])
def test_validation_is_known_when_the_optimizers_are_made(pl, validates):
    def configure_optimizers(self):
        self.seen = compat.will_validate(self.trainer)

    module = module_of(
        pl,
        configure_optimizers=configure_optimizers,
        validation_step=lambda self, batch: None,
        val_dataloader=lambda self: DataLoader([0]) if validates else [],
    )
    trainer_of(pl).fit(module)
    assert module.seen is validates


def test_a_checkpoint_is_read_then_restored_then_cast(pl, tmp_path):
    """The window for stages lies between the strategy's steps, which `intercept` reaches."""
    (first := trainer_of(pl)).fit(module_of(pl))
    first.save_checkpoint(tmp_path / "last.ckpt")
    order, trainer, module = [], trainer_of(pl), module_of(pl)

    def note(name, method, *args, **kwargs):
        order.append(name)
        return method(*args, **kwargs)

    steps = [(module, "setup"), (trainer.strategy, "load_checkpoint"), (module, "load_state_dict")]
    steps += [(trainer.strategy, "setup"), (trainer.precision_plugin, "convert_module")]
    steps += [(module, "configure_optimizers")]
    for owner, name in steps:
        compat.intercept(owner, name, functools.partial(note, name))
    trainer.fit(module, ckpt_path=tmp_path / "last.ckpt")
    assert order == [name for _, name in steps]
    assert not any(name in vars(owner) for owner, name in steps)


def test_a_replaced_hook_is_called_for_the_block(pl):
    module, calls = module_of(pl), []
    hook = functools.partial(lambda: calls.append(1))
    with compat.replaced_hook(module, "configure_optimizers", hook):
        trainer_of(pl).fit(module)
    assert calls == [1] and "configure_optimizers" not in vars(module)


def test_every_checkpoint_is_edited_by_the_last_editor(pl, tmp_path):
    (trainer := trainer_of(pl)).fit(module_of(pl))
    for key in ("first", "second"):
        compat.edit_checkpoints(trainer.strategy, operator.methodcaller("update", {key: 1}))
    trainer.save_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    assert torch.load(tmp_path / "last.ckpt").keys() & {"first", "second"} == {"second"}


def test_only_lightnings_own_batchnorm_sync_is_replaced(pl):
    strategy, ours = trainer_of(pl, sync_batchnorm=True, strategy="ddp").strategy, object()
    compat.replace_batchnorm_sync(strategy, ours)
    compat.replace_batchnorm_sync(strategy, object())
    assert strategy._layer_sync is ours
    assert "self._layer_sync.apply(" in inspect.getsource(type(strategy).setup)


def test_the_spawning_trainer_is_found_on_the_stack(pl, monkeypatch):
    def start_processes(*args, **kwargs):
        raise LookupError(compat.spawning_trainer())

    trainer = trainer_of(pl, strategy="ddp_fork", devices=2)
    assert compat.spawns_workers(trainer) and not compat.spawns_workers(trainer_of(pl))
    monkeypatch.setattr(torch.multiprocessing, "start_processes", start_processes)
    monkeypatch.setenv("MASTER_PORT", "29500")  # never opened; the launcher would leave it set
    with pytest.raises(LookupError) as caught:
        trainer.strategy.launcher.launch(print, trainer=trainer)
    assert caught.value.args == (trainer,)


@pytest.mark.parametrize("damage", [None, "state_dict", "optimizer_states"])
def test_an_error_of_the_restore_is_recognised(pl, tmp_path, damage):
    (first := trainer_of(pl)).fit(module_of(pl))
    first.save_checkpoint(path := tmp_path / "last.ckpt")
    checkpoint = torch.load(path)
    checkpoint.pop(damage, None)
    torch.save(checkpoint, path)
    with pytest.raises((KeyError, FileNotFoundError)) as caught:
        trainer_of(pl).fit(module_of(pl), ckpt_path=path if damage else tmp_path / "none.ckpt")
    assert compat.raised_by_restore(caught.value)


def test_lightnings_refusals_are_told_from_a_users_errors(pl):
    with pytest.raises(ZeroDivisionError) as users:
        trainer_of(pl).fit(module_of(pl, training_step=lambda self, batch: 1 / 0))
    with pytest.raises(ValueError, match="val_check_interval") as lightnings:
        trainer_of(pl, val_check_interval=9).fit(module_of(pl))
    assert compat.raised_by_lightning(lightnings.value)
    assert not compat.raised_by_lightning(users.value) and not compat.raised_by_restore(users.value)


def test_the_advice_that_is_dropped_is_still_given(pl):
    files = Path(pl.__file__).parent.rglob("*.py")
    source = re.sub(r'"\s+f?"', "", "".join(file.read_text(encoding="utf-8") for file in files))
    # torch gives the one about LeafSpec, and the other holds a class's name.
    absent = [text for text in compat._ADVICE if not re.search(text, source)]
    assert absent == ["treespec, LeafSpec", "Total length of `list` across ranks is zero"]


def test_a_modules_device_and_the_step_after_its_on_fit_start(pl):
    seen = []

    class Module(Steps, pl.LightningModule):
        def on_fit_start(self):
            compat.intercept(*compat.step_after_fit_start(self.trainer), self.after)

        def after(self, proceed):
            with compat.reporting_device(self.modules(), torch.device("meta")):
                seen.append(self.device.type)
            seen.extend([self.device.type, self.batches.copy()])
            proceed()

    pl.Trainer(**QUIET).fit(Module(), loader())
    assert seen == ["meta", "cpu", []]


def test_checkpoints_are_announced_and_saved_by_the_given_functions(pl, tmp_path):
    strategy, seen = pl.Trainer(**QUIET).strategy, []
    compat.route_checkpoints(strategy, seen.append, lambda save, _, to, **kw: save({"b": 2}, to))
    strategy.save_checkpoint({"a": 1}, tmp_path / "a.ckpt")
    assert seen == [tmp_path / "a.ckpt"] and torch.load(seen[0]) == {"b": 2}


def test_what_a_model_checkpoint_overwrites_and_links(pl, tmp_path):
    saver = functools.partial(pl.callbacks.ModelCheckpoint, tmp_path)
    assert compat.overwritten_by(saver(save_last=True)) == []
    overwriting = saver(save_last=True, enable_version_counter=False)
    assert compat.overwritten_by(overwriting) == ["{epoch}-{step}.ckpt", "last.ckpt"]
    assert compat.link_made_by(overwriting) is None
    assert compat.link_made_by(saver(save_last="link")) == tmp_path / "last.ckpt"


def test_a_csv_logger_takes_another_writer(pl, tmp_path):
    logger, writer = pl.loggers.CSVLogger(tmp_path), object()
    assert compat.writer_of(logger) is None
    compat.set_writer(logger, writer)
    assert logger.experiment is compat.writer_of(logger) is writer


def test_sigterm_is_left_to_the_handler_of_the_process(pl):
    trainer, seen = pl.Trainer(**QUIET), []
    compat.leave_sigterm(trainer)
    before = signal.signal(signal.SIGTERM, lambda number, frame: seen.append(number))
    try:
        trainer._signal_connector.register_signal_handlers()
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [signal.SIGTERM] and not trainer.received_sigterm
