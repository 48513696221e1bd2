"""Lightning's private names, stack frames and patches. Importing it imports no Lightning."""

import ast
import copy
import functools
import logging
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from trainprep._compat.python import source_of

#: Where `save_hyperparameters` keeps a module's arguments, and a deep copy of them.
SAVED_HYPERPARAMETERS = frozenset({"_hparams", "_hparams_initial"})

_CORES = ("pytorch_lightning.core", "lightning.pytorch.core")
_PACKAGES = ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric")
_CHATTY_LOGGERS = ("utilities.rank_zero", "utilities.distributed", "accelerators.cuda")
# Advice about choices that the command makes, and that the user cannot act on.
_ADVICE = (
    "does not have many workers",
    "smaller than the logging interval",
    "but have no `val_dataloader`",
    "configure_optimizers` returned `None`",
    "module\\(s\\) in eval mode",
    "treespec, LeafSpec",
    "Total length of `list` across ranks is zero",
    "exists and is not empty",
    "The dirpath has changed",
)


def is_default_hook(owner: object, hook: str) -> bool:
    """Whether a class's or an object's `hook` is the one that Lightning's base classes define."""
    method = getattr(owner, hook, None)
    home = getattr(method, "__module__", None) or ""
    # `LightningDataModule.from_datasets` makes real hooks inside Lightning's own module.
    return home.startswith(_CORES) and "<locals>" not in getattr(method, "__qualname__", "")


def overrides(owner: object, hook: str) -> bool:
    """Whether a class or an object has `hook`, and not just Lightning's default for it."""
    return getattr(owner, hook, None) is not None and not is_default_hook(owner, hook)


@functools.cache
def trainer_arguments() -> list[str]:
    """The Trainer's argument names, read from its source: importing it takes seconds."""
    source = source_of("pytorch_lightning", "trainer", "trainer.py")
    trainer = next(n for n in source.body if getattr(n, "name", "") == "Trainer")
    init = next(
        n for n in ast.walk(trainer) if isinstance(n, ast.FunctionDef) and n.name == "__init__"
    )
    return [argument.arg for argument in init.args.kwonlyargs]


def has_trainer(module: Any) -> bool:
    """Whether a Trainer has taken the module. Its `trainer` raises until one has."""
    return getattr(module, "_trainer", None) is not None


def loader_source(trainer: Any) -> Any:
    """Where the running call gets its loader: an `instance`, and the `name` of the hook on it."""
    return getattr(trainer, f"{trainer.state.fn.value}_loop")._data_source


def transferred(module: Any, batch: Any, device: Any) -> Any:
    """The batch after the three transfer hooks of the module, or of its DataModule."""
    return module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch), device)


def will_validate(trainer: Any) -> bool:
    """Whether the fit has validation batches. It makes their loader ahead of time to find out."""
    trainer.fit_loop.epoch_loop.val_loop.setup_data()
    return bool(trainer.enable_validation and sum(trainer.num_val_batches))


@contextmanager
def reporting_device(modules: Iterable[Any], device: object) -> Iterator[None]:
    """For the block, the `device` of the LightningModules among them is this one. Nothing moves."""
    with ExitStack() as undo:
        for module in modules:
            if any(cls.__name__ == "_DeviceDtypeModuleMixin" for cls in type(module).__mro__):
                undo.callback(setattr, module, "_device", module._device)
                module._device = device
        yield


def step_after_fit_start(trainer: Any) -> tuple[object, str]:
    """The owner and name of a method that a fit calls after the module's `on_fit_start`."""
    return trainer._checkpoint_connector, "restore_training_state"


def batchnorm_sync(strategy: Any) -> object:
    """The plugin that converts the layers for `sync_batchnorm=True`, if there is one."""
    return getattr(strategy, "_layer_sync", None)


def replace_batchnorm_sync(strategy: Any, plugin: object) -> None:
    """Have `plugin` convert the layers for `sync_batchnorm=True`. A user's own plugin stays."""
    if type(batchnorm_sync(strategy)).__name__ == "TorchSyncBatchNorm":
        strategy._layer_sync = plugin


def wrap_ddp_again(strategy: Any) -> None:
    """Put a new DistributedDataParallel in the place of the strategy's, if it has one."""
    from torch.nn.parallel import DistributedDataParallel

    if isinstance(old := strategy.model, DistributedDataParallel):
        old._remove_autograd_hooks()
        strategy.model = old.module
        strategy.configure_ddp()


def optimizer_wrappers(trainer: Any) -> list[Any]:
    """What a module's `optimizers()` gives. Their `step` counts towards `global_step`."""
    return list(trainer.strategy._lightning_optimizers)


def spawns_workers(trainer: Any) -> bool:
    return type(trainer.strategy.launcher).__name__ == "_MultiProcessingLauncher"


def spawning_trainer() -> Any:
    """The Trainer that waits for its spawned workers further up the stack, if there is one."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    launches = (frame.f_locals for frame in frames if frame.f_code.co_name == "launch")
    return next((names["trainer"] for names in launches if "trainer" in names), None)


def coming_checkpoint_path(trainer: Any) -> Any:
    """Until the restore, the path is known only to the Trainer's call that is under way."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if "ckpt_path" in frame.f_code.co_varnames and frame.f_locals.get("self") is trainer:
            return frame.f_locals["ckpt_path"]
    return None


def raised_by_restore(error: BaseException) -> bool:
    """Whether the Trainer was reading a checkpoint, or loading its weights or optimizers."""
    names = {frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)}
    return not names.isdisjoint({"resume_start", "restore_model", "restore_training_state"})


def raised_by_lightning(error: BaseException) -> bool:
    """Whether Lightning's own code raised the error, and not code that it called."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return str(frame.f_globals.get("__name__")).startswith(_PACKAGES)


@contextmanager
def without_advice() -> Iterator[None]:
    """Drop Lightning's notices about devices, and its warnings that are only advice."""
    with ExitStack() as undo, warnings.catch_warnings():
        for name in (f"{package}.{part}" for package in _PACKAGES for part in _CHATTY_LOGGERS):
            logger = logging.getLogger(name)
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.WARNING)
        for text in _ADVICE:
            warnings.filterwarnings("ignore", message=f"(?s).*{text}")
        yield


# The patches set attributes of one object. They are partials, which pickle with that object and
# which Lightning accepts as hooks.


@contextmanager
def replaced_hook(owner: object, name: str, hook: Callable[..., Any]) -> Iterator[None]:
    """For the block, `hook` stands in for a method of the owner's class."""
    vars(owner)[name] = hook
    try:
        yield
    finally:
        del vars(owner)[name]


@contextmanager
def wrapped(owner: object, name: str, handler: Callable[..., Any]) -> Iterator[None]:
    """For the block, send each call of a method to `handler`, with the method as first argument."""
    own = vars(owner).get(name)
    vars(owner)[name] = functools.partial(handler, getattr(owner, name))
    try:
        yield
    finally:
        del vars(owner)[name]
        if own is not None:
            vars(owner)[name] = own


def intercept(owner: object, name: str, handler: Callable[..., Any]) -> None:
    """Send the next call of a method to `handler`, with the method as its first argument."""
    vars(owner)[name] = functools.partial(_intercepted, owner, name, vars(owner).get(name), handler)


def stop_intercepting(owner: object, name: str) -> None:
    patch: Any = vars(owner).get(name)
    if getattr(patch, "func", None) is _intercepted:
        del vars(owner)[name]
        if (own := patch.args[2]) is not None:
            vars(owner)[name] = own


def _intercepted(owner: object, name: str, own: Any, handler: Any, /, *args: Any, **kw: Any) -> Any:
    stop_intercepting(owner, name)
    return handler(own or getattr(type(owner), name).__get__(owner), *args, **kw)


def edit_checkpoints(strategy: Any, edit: Callable[[dict[str, Any]], None]) -> None:
    """Have `edit` see each checkpoint. Callbacks do not see one that has only weights."""
    save = strategy.save_checkpoint
    if isinstance(save, functools.partial) and save.func is _save_edited:
        save = save.args[0]
    if getattr(save, "__self__", None) is strategy:  # a bound method would pickle as this wrapper
        save = functools.partial(save.__func__, strategy)
    strategy.save_checkpoint = functools.partial(_save_edited, save, edit)


def _save_edited(save: Any, edit: Any, checkpoint: dict[str, Any], *args: Any, **kw: Any) -> None:
    edit(checkpoint)
    save(checkpoint, *args, **kw)


def route_checkpoints(
    strategy: Any, announce: Callable[[Any], None], save: Callable[..., None]
) -> bool:
    """Tell `announce` each checkpoint's path ahead of time, and have `save` write the file.

    `save` gets Lightning's own function first. A user's CheckpointIO, and a strategy that writes
    shards, save in their own way. The result is False for such a CheckpointIO.
    """
    original = strategy.save_checkpoint

    def announced(checkpoint: Any, filepath: Any, *args: Any, **kwargs: Any) -> None:
        announce(filepath)
        original(checkpoint, filepath, *args, **kwargs)

    strategy.save_checkpoint = announced
    plugin = strategy.checkpoint_io
    while hasattr(plugin, "checkpoint_io"):  # AsyncCheckpointIO wraps another
        plugin = plugin.checkpoint_io
    if plugin.save_checkpoint.__qualname__ != "TorchCheckpointIO.save_checkpoint":
        return False
    plugin.save_checkpoint = functools.partial(save, plugin.save_checkpoint)
    return True


def restoring_optimizers(trainer: Any) -> AbstractContextManager[None]:
    """For the block, a resume calls `load_optimizer_state_dict`, which sharding turns off."""
    connector = trainer._checkpoint_connector
    return wrapped(
        connector, "restore_lr_schedulers", functools.partial(_optimizers_first, connector)
    )


def _optimizers_first(connector: Any, restore_schedulers: Callable[[], None]) -> None:
    connector.restore_optimizers()
    restore_schedulers()


def overwritten_by(saver: Any) -> list[str]:
    """The templates of the names at which a ModelCheckpoint replaces a file that it finds."""
    if getattr(saver, "_enable_version_counter", True):
        return []
    names = [saver.filename or "{epoch}-{step}"] if saver.save_top_k else []
    names += [saver.CHECKPOINT_NAME_LAST] if saver.save_last else []
    return [name + saver.FILE_EXTENSION for name in names]


def link_made_by(saver: Any) -> Path | None:
    """The link that `save_last="link"` is going to make, which no CheckpointIO hears of."""
    if getattr(saver, "save_last", None) != "link":
        return None
    link = Path(saver.dirpath, saver.CHECKPOINT_NAME_LAST + saver.FILE_EXTENSION)
    return None if link.exists() else link


def save_last_now(saver: Any, trainer: Any) -> None:
    """Have a ModelCheckpoint bring its `last.ckpt` up to this step, if it keeps one."""
    if saver._should_skip_saving_checkpoint(trainer):
        return
    metrics, asked = saver._monitor_candidates(trainer), saver.save_last
    if asked:
        saver.save_last = True  # no file has this step, so there is none to link to
        try:
            saver._save_last_checkpoint(trainer, metrics)
        finally:
            saver.save_last = asked
    elif saver.filename == saver.CHECKPOINT_NAME_LAST and saver.monitor is None:
        saver._save_topk_checkpoint(trainer, metrics)


@contextmanager
def editing_evaluation(trainer: Any, edit: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    """For the block, `edit` gets the new loaders of a validation or a test, and gives others."""
    with ExitStack() as patches:
        for loop in (trainer.fit_loop.epoch_loop.val_loop, trainer.test_loop):
            handler = functools.partial(_set_up_edited, loop, edit)
            patches.enter_context(wrapped(loop, "setup_data", handler))
        yield


def _set_up_edited(loop: Any, edit: Any, setup_data: Any) -> None:
    before = loop._combined_loader
    setup_data()
    if loop._combined_loader is not before:
        loop._combined_loader.flattened = edit(loop._combined_loader.flattened)


def with_batch_sampler(loader: Any, batches: Any) -> Any:
    """A copy of a DataLoader that fetches these batches of indices."""
    made = copy.copy(loader)
    vars(made).update(batch_sampler=batches, _iterator=None)  # a DataLoader refuses the assignment
    return made


def log_folder(trainer: Any) -> Any:
    """The first logger's folder, or None. `Trainer.log_dir` would wait for all ranks to ask."""
    logger = trainer.logger
    names = {cls.__name__ for cls in type(logger).__mro__}
    has_own = names & {"TensorBoardLogger", "CSVLogger"}
    return getattr(logger, "log_dir" if has_own else "save_dir", None)


def writer_of(logger: Any) -> Any:
    """A logger's `experiment`, if it has one yet. Asking for that would make it, and its files."""
    return getattr(logger, "_experiment", None)


def set_writer(logger: Any, writer: object) -> None:
    """Have a CSVLogger write through an object with the methods of its ExperimentWriter."""
    logger._experiment = writer


def name_epochs(trainer: Any, name: Callable[[Any, int], str]) -> None:
    """Give the rich bar its label. Its own counts from 0, and is `Epoch 0/-2` without a limit."""
    bar = trainer.progress_bar_callback
    if hasattr(bar, "_get_train_description"):
        bar._get_train_description = functools.partial(_label, bar, name)


def _label(bar: Any, name: Callable[[Any, int], str], epoch: int) -> str:
    return name(bar.trainer, epoch).capitalize().ljust(len(bar.validation_description))


def leave_sigterm(trainer: Any) -> None:
    """Leave SIGTERM to the process's handler. Lightning's starts a collective, which may block."""
    trainer._signal_connector._sigterm_notifier_fn = lambda number, frame: None


def is_model_parallel(strategy: Any) -> bool:
    """Whether the strategy is the ModelParallelStrategy of either package."""
    return any(cls.__name__ == "ModelParallelStrategy" for cls in type(strategy).__mro__)


@contextmanager
def as_configured(trainer: Any) -> Iterator[None]:
    """ModelParallelStrategy refuses a module without `configure_model`, however it was sharded."""
    module, hook = trainer.lightning_module, "configure_model"
    with ExitStack() as patches:
        if is_model_parallel(trainer.strategy) and not overrides(module, hook):
            patches.enter_context(replaced_hook(module, hook, lambda: None))
        yield


@contextmanager
def synced_batchnorm(strategy: Any, module: Any) -> Iterator[None]:
    """ModelParallelStrategy takes `sync_batchnorm=True`, and converts nothing."""
    sync: Any = batchnorm_sync(strategy)
    with ExitStack() as undo:
        if sync is not None:
            undo.callback(sync.revert, sync.apply(module))
        yield


def materialise(module: Any, device: Any) -> None:
    """What ModelParallelStrategy does to all of a LightningModule that has a meta tensor."""
    from lightning_fabric.utilities.init import _materialize_distributed_module

    _materialize_distributed_module(module, device)


def set_mesh_shape(strategy: Any, data_parallel: int, tensor_parallel: int) -> None:
    """The strategy takes its mesh's shape before the Trainer has counted the devices."""
    strategy._data_parallel_size, strategy._tensor_parallel_size = data_parallel, tensor_parallel
