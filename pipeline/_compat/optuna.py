"""The private names of Hydra's Optuna sweeper: 1.3 with Optuna 2, and 1.4 with Optuna 5."""

import importlib
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

_PLUGIN = "hydra_plugins.hydra_optuna_sweeper"


def is_optunas(sweeper: Any) -> bool:
    """Of the config in `hydra.sweeper`."""
    return str(sweeper.get("_target_")).startswith(f"{_PLUGIN}.")


class Stored(NamedTuple):
    state: str
    params: dict[str, Any]
    number: int
    value: float | None


class Search:
    """A sweeper that has made its study, and has yet to ask it for a trial."""

    def __init__(self, sweeper: Any, arguments: Sequence[str], study: Any) -> None:
        self._sweeper, self.study = sweeper, study
        plugin = importlib.import_module(f"{_PLUGIN}._impl")
        written = [*sweeper._parse_sweeper_params_config(), *arguments]
        # 1.4 gives the overrides that delete a key as a third part.
        space, *self._fixed = plugin.create_params_from_overrides(written)
        space = {**(getattr(sweeper, "search_space_distributions", None) or {}), **space}  # 1.3
        #: The distribution of each searched key, but for those of a `custom_search_space`.
        self.space: dict[str, Any] = {k: v for k, v in space.items() if k not in self._fixed[0]}

    @property
    def has_other_direction(self) -> bool:
        """A stored study keeps the one that it was made with."""
        return bool(self.study.direction.name.lower() != self._sweeper._get_directions()[0].lower())

    def count_as_run(self, trials: int) -> None:
        self._sweeper.n_trials -= trials

    def take_grid(self) -> list[dict[str, Any]] | None:
        """A GridSampler's points, for the caller to enqueue: it knows only trials that it drew."""
        with _quietly() as optuna:
            if not isinstance(sampler := self.study.sampler, optuna.samplers.GridSampler):
                return None
            self.study.sampler = optuna.samplers.RandomSampler(seed=0)
        return [dict(zip(sampler._param_names, at, strict=True)) for at in sampler._all_grids]

    def enqueue(self, params: dict[str, Any]) -> None:
        with _quietly():
            self.study.enqueue_trial(params)

    def add(self, trial: Any, value: float | None) -> None:
        """Tell the study of a trial that it was not asked for. Without a value, it has failed."""
        with _quietly() as optuna:
            state = optuna.trial.TrialState["FAIL" if value is None else "COMPLETE"]
            told = {
                name: getattr(trial, name) for name in ("params", "distributions", "user_attrs")
            }
            self.study.add_trial(optuna.trial.create_trial(state=state, value=value, **told))

    def trial_at(self, params: dict[str, Any]) -> tuple[Any, Sequence[str]]:
        """A trial of no study with these values, and its overrides.

        Raises ValueError if the search space lacks one. Optuna 2 may draw another value instead.
        """
        with _quietly() as optuna:
            scratch = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed=0))
            scratch.enqueue_trial(params)
            trial = scratch.ask()
            (overrides,) = self._sweeper._configure_trials([trial], self.space, *self._fixed)
            optuna.trial.create_trial(
                value=0, params=trial.params, distributions=trial.distributions
            )
        return trial, overrides

    def trials(self) -> list[Stored]:
        """Those that the study has from its storage."""
        return [
            Stored(
                each.state.name,
                each.system_attrs.get("fixed_params", {}) | each.params,
                each.number,
                each.value,
            )
            for each in self.study.trials
        ]

    def abandon(self, number: int) -> None:
        with _quietly() as optuna:
            self.study.tell(number, state=optuna.trial.TrialState.FAIL)


@contextmanager
def _quietly() -> Iterator[Any]:
    """Optuna 2 calls half of its interface experimental, and every version logs each new study."""
    optuna = importlib.import_module("optuna")
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield optuna
    finally:
        optuna.logging.set_verbosity(level)


def _mend_storage(optuna: Any) -> None:
    """Optuna 2 does not commit a new database's version, which SQLAlchemy 2 then drops."""

    def stamp(manager: Any, revision: str) -> None:
        migration = importlib.import_module("alembic.migration")
        with manager.engine.begin() as connection:
            context = migration.MigrationContext.configure(connection)
            context.stamp(manager._create_alembic_script(), revision)

    if optuna.__version__.startswith("2."):
        optuna.storages._rdb.storage._VersionManager._set_alembic_revision = stamp


@contextmanager
def patched_search(on_study: Callable[[Search], None]) -> Iterator[None]:
    """Step in once the block's sweeper has its study, and let it end without a best trial."""
    logging.getLogger("alembic").setLevel(logging.WARNING)  # Optuna 2 imports it, which it logs
    plugin, optuna = map(importlib.import_module, (f"{_PLUGIN}._impl", "optuna"))
    _mend_storage(optuna)
    sweep, create_study = plugin.OptunaSweeperImpl.sweep, optuna.create_study

    def patched(sweeper: Any, arguments: list[str]) -> None:
        studies = []

        def create(**options: Any) -> Any:
            vars(optuna).update(create_study=create_study)
            try:
                studies.append(create_study(**options))
            except ValueError as error:  # Optuna 2 refuses what Optuna 5 ignores
                if "overwrite study direction" not in str(error):
                    raise
                studies.append(optuna.load_study(options["study_name"], options["storage"]))
            # A GridSampler calls it after its last trial. It raises, and `n_trials` ends the grid.
            studies[0].stop = lambda: None
            on_study(Search(sweeper, arguments, studies[0]))
            return studies[0]

        vars(optuna).update(create_study=create)
        try:
            sweep(sweeper, arguments)
        except ValueError:  # from `best_trial`, if all have failed
            if not studies or {each.state.name for each in studies[0].trials} != {"FAIL"}:
                raise
        finally:
            vars(optuna).update(create_study=create_study)

    plugin.OptunaSweeperImpl.sweep = patched
    try:
        yield
    finally:
        plugin.OptunaSweeperImpl.sweep = sweep
