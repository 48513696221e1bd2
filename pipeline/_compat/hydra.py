"""The private names, stack frames, error texts and patches of Hydra, its plugins and OmegaConf."""

import importlib
import itertools
import re
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml
from hydra import __version__, version
from hydra._internal.config_loader_impl import ConfigLoaderImpl as ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource as FileConfigSource
from hydra._internal.hydra import Hydra as _Hydra
from hydra._internal.instantiate import _instantiate2
from hydra._internal.sources_registry import SourcesRegistry as SourcesRegistry
from hydra._internal.utils import create_config_search_path as create_config_search_path
from hydra.core import utils
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException

from trainprep._compat.python import globals_along

#: The `# @package` line and its like at the top of a file's text, by key.
header_of = FileConfigSource._get_header_dict
_resolvers_lock = threading.RLock()
#: Hydra 1.3 requires OmegaConf 2.3, and 1.4 requires 2.4.
_IS_1_4 = not __version__.startswith("1.3.")
#: How often `instantiate` resolves a text. Each time takes one level of escapes from it.
RESOLUTIONS = 1 if _IS_1_4 else 2
#: By module, the function in which 1.4 warns that it has no list of allowed targets.
_ASKS_FOR_LIST = {
    "hydra._internal.instantiate._instantiate2": "_warn_legacy_execution_whitelist",
    "hydra._internal.logging_config": "_warn_legacy_logging_execution_whitelist",
}
_askers = [
    (names, name, names[name])
    for module, name in (_ASKS_FOR_LIST.items() if _IS_1_4 else ())
    if name in (names := vars(importlib.import_module(module)))
]


class Hydra(_Hydra):
    """Finds `hydra.mode` in any of the composed files, and composes a single run once.

    Hydra 1.3 composes for `get_mode` and again for `run`. 1.4 looks only at the primary file.
    """

    def get_mode(self, config_name: str | None, overrides: list[str], *args: Any) -> Any:
        load = partial(self.config_loader.load_configuration, config_name, overrides)
        with suppress(Exception):  # a sweep's overrides
            config = load(RunMode.RUN)
            self._composed = (config_name, list(overrides), RunMode.RUN), config
            return config.hydra.mode
        with suppress(Exception):  # a mistake, which the launch will meet again
            return load(RunMode.MULTIRUN, validate_sweep_overrides=False).hydra.mode
        return None

    def compose_config(
        self,
        config_name: str | None,
        overrides: list[str],
        run_mode: RunMode,
        *args: Any,
        **kw: Any,
    ) -> DictConfig:
        key, config = vars(self).pop("_composed", (None, None))
        load = "_load_configuration" if _IS_1_4 else "load_configuration"
        with ExitStack() as undo:
            if key == (config_name, overrides, run_mode):
                vars(self.config_loader)[load] = lambda **_: config
                undo.callback(vars(self.config_loader).pop, load)
            return super().compose_config(config_name, overrides, run_mode, *args, **kw)


class SweepComposer(ConfigLoaderImpl):
    """Lets a subclass step in where a sweep's own config is composed, whichever way Hydra asks."""

    def compose_sweep(
        self, compose: Callable[[list[str]], DictConfig], overrides: list[str]
    ) -> DictConfig:
        return compose(overrides)

    def _load_configuration_impl(self, *args: Any, **options: Any) -> DictConfig:
        load: Callable[..., DictConfig] = partial(super()._load_configuration_impl, *args)
        if options["run_mode"] != RunMode.MULTIRUN:
            return load(**options)
        overrides = options.pop("overrides")
        options.pop("parsed_overrides", None)
        return self.compose_sweep(lambda chosen: load(overrides=chosen, **options), overrides)


@cache
def yaml_loader() -> type[yaml.SafeLoader]:
    """Reads values as OmegaConf does, but in Python: the C reader of OmegaConf 2.4 tells less."""
    module = importlib.import_module("omegaconf._yaml" if _IS_1_4 else "omegaconf._utils")
    theirs = module.get_yaml_loader()
    tables = {
        name: getattr(theirs, name) for name in ("yaml_implicit_resolvers", "yaml_constructors")
    }
    return type("Loader", (yaml.SafeLoader,), tables)


def register_resolver(name: str, function: Callable[..., Any], *, use_cache: bool = False) -> None:
    """OmegaConf 2.4 deprecates the name that 2.3 recommends, and the other way round."""
    register = getattr(OmegaConf, "register_resolver" if _IS_1_4 else "register_new_resolver")
    register(name, function, replace=True, use_cache=use_cache)


@contextmanager
def no_list_asked_for() -> Iterator[None]:
    """In the block, 1.4 does not ask for a list of allowed targets, which a user cannot give.

    Such a list must also name the class of each module that a target returns, which no recipe
    tells. Hydra's own list of forbidden targets still holds, as does a list that a host has set.
    """
    with ExitStack() as undo:
        for names, name, ask in _askers:
            undo.callback(names.update, {name: ask})
            names[name] = lambda *args: None
        yield


def instantiate(config: dict[str, Any], **options: Any) -> Any:
    with no_list_asked_for():
        return _instantiate2.instantiate(config, **options)


def not_missing(value: Any) -> Any:
    """A literal `???` as OmegaConf 2.4 wants it. 1.4 would call a target without that argument."""
    is_mark = _IS_1_4 and isinstance(value, str) and re.fullmatch(r"\\*\?\?\?", value)
    return f"\\{value}" if is_mark else value


def without_aliases(primary: DictConfig, overrides: Sequence[str]) -> list[str]:
    """The overrides as 1.4 will read them, given the `hydra.aliases` of the primary config."""
    if not _IS_1_4:
        return list(overrides)
    aliases = importlib.import_module("hydra._internal.override_aliases").OverrideAliases
    return list(map(aliases.from_config(primary).expand, overrides))


def has_parent(config: DictConfig) -> bool:
    return config._get_parent() is not None


def apply_overrides(config: DictConfig, overrides: Sequence[str]) -> None:
    """The last step of Hydra's composition, alone."""
    parsed = OverridesParser.create().parse_overrides(list(overrides))
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)


def error_of(failed: JobReturn) -> Any:
    """What a job raised. The public `return_value` also prints the job's overrides."""
    return failed._return_value


@contextmanager
def version_base(base: str) -> Iterator[None]:
    """The version base for the block. A host's may be unset, which `setbase` cannot restore.

    Hydra 1.4 has one behaviour, and warns of any base.
    """
    state = version.VersionBase.instance()
    hosts = state.version_base
    if not _IS_1_4:
        version.setbase(base)
    try:
        yield
    finally:
        state.version_base = hosts


@contextmanager
def watching_resolver(name: str, tell: Callable[[tuple[Any, ...], Any], None]) -> Iterator[None]:
    """In the block, `tell` the arguments and result of each call of the resolver `name`."""
    thread = threading.current_thread()

    def watched(config: Any, parent: Any, node: Any, args: tuple[Any, ...], texts: Any) -> Any:
        result = resolver(config, parent, node, args, texts)
        if threading.current_thread() is thread:
            tell(args, result)
        return result

    with _resolvers_lock:
        registry = BaseContainer._resolvers
        if name not in registry:
            yield
            return
        resolver, registry[name] = registry[name], watched
        try:
            yield
        finally:
            registry[name] = resolver


@contextmanager
def only_resolvers(allowed: dict[str, Callable[..., Any]]) -> Iterator[list[str]]:
    """In the block, this thread calls `allowed` in place of the registered resolvers.

    A call of any other fails, and is added to the list.
    """
    thread, refused = threading.current_thread(), list[str]()

    def call(name: str, config: Any, parent: Any, node: Any, args: Any, texts: Any) -> Any:
        if threading.current_thread() is not thread:
            return registered[name](config, parent, node, args, texts)
        if name not in ours:
            refused.append(f"${{{name}:{','.join(texts)}}}")
            raise PermissionError(f"{name} is not trusted")
        return ours[name](config, parent, node, args, texts)

    with _resolvers_lock:
        registry, ours = BaseContainer._resolvers, {}
        for name, function in allowed.items():
            register_resolver("trainprep.wrapped", function)
            ours[name] = registry.pop("trainprep.wrapped")
        registered = dict(registry)
        registry.update({name: partial(call, name) for name in registered})
        try:
            yield refused
        finally:
            registry.update(registered)


def resolution_failure(error: BaseException) -> str:
    """Why an interpolation failed, in the resolver's own words."""
    return re.sub(r"^\w+ raised while resolving interpolation: ", "", str(error)).splitlines()[0]


def is_composition_error(error: Exception) -> bool:
    """Hydra refuses a malformed defaults list with a plain ValueError, or an assertion."""
    module = globals_along(error)[-1].get("__name__", "")
    inside = module.startswith(("hydra._internal.", "hydra.core.default_"))
    return inside or isinstance(error, (HydraException, OmegaConfBaseException))


def missing_key(error: Exception) -> str | None:
    """The key of an override that Hydra refused as it was not in the config."""
    found = re.match(r"Could not override '([^']+)'\.\nTo append", str(error))
    return found[1] if found else None


_JOB_WRITERS = {name: vars(utils)[name] for name in ("_save_config", "configure_log")}
_held_back: dict[Path, str] = {}


def hold_back_job_files() -> None:
    """Keep this process's next job from saving its configs and from setting up its logging."""

    def note(config: DictConfig, filename: str, folder: Path) -> None:
        _held_back[folder / filename] = OmegaConf.to_yaml(config)

    _held_back.clear()
    vars(utils).update(_save_config=note, configure_log=lambda *args, **kwargs: None)


def held_back_configs() -> dict[Path, str]:
    """End `hold_back_job_files`, and give the text of each file that the job would have saved."""
    vars(utils).update(_JOB_WRITERS)
    configs = dict(_held_back)
    _held_back.clear()
    return configs


def folder_not_made(error: OSError) -> str | None:
    """The job's folder, if the error is Hydra's failure to make that."""
    run_job = vars(utils)["_run_job" if _IS_1_4 else "run_job"]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for caller, called in itertools.pairwise(frames):
        if caller.f_code is run_job.__code__ and called.f_code.co_name == "mkdir":
            return str(caller.f_locals["output_dir"])
    return None


def in_logging_setup(error: Exception) -> bool:
    """Whether the error was raised while Hydra set up logging."""
    code = _JOB_WRITERS["configure_log"].__code__
    return any(frame.f_code is code for frame, _ in traceback.walk_tb(error.__traceback__))


class _DropJobConfigs(Callback):
    """Takes the two whole configs out of a job's result, which the sweeper keeps to its end."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        job_return.cfg = job_return.hydra_cfg = None


@contextmanager
def patched_sweeps(
    on_start: Callable[[DictConfig], None], wrap_launcher: Callable[[Any], Any]
) -> Iterator[None]:
    """Step in before the block's sweeper is made, and between it and its launcher.

    The sweeper then keeps no job's config, and does not compose every job ahead of its launch.
    Hydra's own does not save `multirun.yaml`.
    """
    plugins = Plugins.instance()
    make_sweeper, make_launcher = plugins.instantiate_sweeper, plugins.instantiate_launcher

    def sweeper(*, hydra_context: Any, task_function: Any, config: DictConfig) -> Any:
        on_start(config)
        hydra_context.callbacks.callbacks.insert(0, _DropJobConfigs())  # the first is told last
        made = make_sweeper(hydra_context=hydra_context, task_function=task_function, config=config)
        vars(made)["validate_batch_is_legal"] = lambda batch: None
        if type(made).__name__ == "BasicSweeper":
            names = type(made).sweep.__globals__
            undo.callback(names.update, OmegaConf=OmegaConf)
            names["OmegaConf"] = SimpleNamespace(save=lambda config, file: None)
        return made

    def launcher(hydra_context: Any, task_function: Any, config: DictConfig) -> Any:
        return wrap_launcher(make_launcher(hydra_context, task_function, config))

    vars(plugins).update(instantiate_sweeper=sweeper, instantiate_launcher=launcher)
    try:
        with ExitStack() as undo:
            yield
    finally:
        del vars(plugins)["instantiate_sweeper"], vars(plugins)["instantiate_launcher"]


def set_in_sweeper(config: DictConfig, key: str, value: float | str) -> None:
    """Change a sweep's `hydra.sweeper`, and its jobs' too: 1.4 refuses a job where that differs."""
    with read_write(config.hydra):
        OmegaConf.update(config.hydra.sweeper, key, value)
        if "overrides" in config.hydra:
            config.hydra.overrides.hydra.append(f"hydra.sweeper.{key}={value}")


class JobNumbers(int):
    """An `initial_job_idx` for jobs whose numbers have gaps. Launchers add a job's index to it."""

    numbers: Sequence[int]

    def __new__(cls, numbers: Sequence[int]) -> "JobNumbers":
        first = super().__new__(cls, numbers[0])
        first.numbers = numbers
        return first

    def __getnewargs__(self) -> tuple[Any]:
        return (self.numbers,)

    def __add__(self, index: int) -> int:
        return self.numbers[index]


def submitted_jobs(error: BaseException) -> list[Any]:
    """The submitit jobs of the launch that raised `error` for a lost one. The others run on."""
    if submitit := sys.modules.get("submitit"):
        for frame, _ in traceback.walk_tb(error.__traceback__):
            jobs = frame.f_locals.get("jobs")
            if isinstance(jobs, list) and jobs and isinstance(jobs[0], submitit.Job):
                return jobs
    return []
