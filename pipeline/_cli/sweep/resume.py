"""`--resume`: which of a sweep's jobs its folder has already, and where the others run."""

import copy
import itertools
import pickle
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.core.utils import env_override
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainprep._cli.job import Job
from trainprep._cli.sweep.identity import key_of
from trainprep._cli.sweep.job import REFUSED, objective_of
from trainprep._cli.sweep.ledger import Entry, Ledger
from trainprep._cli.sweep.loader import COMPOSITION_ERRORS, SweepLoader
from trainprep._cli.sweep.past import PastJob, past_jobs
from trainprep._compat.hydra import apply_overrides
from trainprep._protocol.plain import escaped
from trainprep._recipe.objective import Objective
from trainprep._storage.claim import Claim

#: The number of a job that is to run, and its overrides.
Launch = tuple[int, Sequence[str]]


def path_override(key: str, path: Path) -> str:
    return f"{key}={QuotedString(escaped(str(path)), Quote.single).with_quotes()}"


class Resume:
    """Gives each job that the sweeper asks for the earlier one with its key, or a new number."""

    def __init__(self, job: Job, ledger: Ledger, loader: SweepLoader, config: DictConfig) -> None:
        assert ledger.claim is not None
        self._job, self._ledger, self._loader, self._config = job, ledger, loader, config
        self._claim: Claim = ledger.claim
        self._composed: dict[tuple[str, ...], tuple[bytes, Any]] = {}
        #: The finished jobs that the sweeper has asked for.
        self.kept: list[Entry] = []
        self.past = past_jobs(self._claim.directory)
        self._waiting: dict[str, list[PastJob]] = {}
        self._numbers = {job.number for job in self.past}
        self._next = itertools.count(max(self._numbers, default=-1) + 1)
        seen = set[int]()
        for past in self.past:
            if past.number in seen:  # two sweeps have used the folder, with other subfolders
                past.number = self._new_number()
            seen.add(past.number)
            if not past.is_finished and ledger.is_writer:
                with Claim(past.directory, sweep=self._claim).locked():
                    pass  # a cluster's job may have outlived its command
        for past in sorted(self.past, key=lambda each: not each.is_finished):
            self._waiting.setdefault(past.key, []).append(past)
        self._known = cache(self._identify)
        self._has_matched = False

    def place(self, batch: Sequence[Sequence[str]], first: int) -> list[Entry | Launch]:
        """For each job, the entry of its result, or the number and overrides to run it with."""
        found = [self._take(overrides) for overrides in batch]
        # A job keeps the number that an unbroken sweep would have given it, where that is free.
        own = {n for n, past in enumerate(found, first) if past is None and self._is_free(n)}
        self._numbers |= own
        placed: list[Entry | Launch] = []
        for number, (overrides, past) in enumerate(zip(batch, found, strict=True), first):
            if past is None:
                number = number if number in own else self._new_number()
                placed.append((number, [*overrides, *self._free_folder(overrides, number)]))
            elif past.is_finished:
                placed.append(self._keep(past, overrides))
            else:
                placed.append((past.number, [*overrides, self._in_folder(past.directory)]))
        self._has_matched |= any(found)
        self.take_over()
        return placed

    def adopt(self, past: PastJob, overrides: Sequence[str]) -> Entry:
        """Keep a finished job that the sweeper will not ask for."""
        self._waiting[past.key].remove(past)
        self._has_matched = True
        return self._keep(past, overrides)

    def others(self, asked: list[Entry]) -> list[Entry]:
        """The finished jobs that nothing has asked for, and that the recipe still describes."""
        rest = (past for past in self._rest() if past.is_finished and self._is_current(past))
        fixed = [each for each in asked[0].overrides if all(each in e.overrides for e in asked)]
        return [self._entry(past, self._respelled(past, fixed)) for past in rest]

    def _respelled(self, past: PastJob, fixed: list[str]) -> list[str]:
        """With the command's overrides where they mean the same, or a ranking would split them."""
        overrides = [each for each in past.overrides if _name(each).split(".")[0] != "objective"]
        for new in (each for each in fixed if each not in overrides):
            changed = [*(each for each in overrides if _name(each) != _name(new)), new]
            if self.key(changed) == past.key:
                overrides = changed
        return overrides

    def outdated(self) -> list[int]:
        """The numbers of the finished jobs of another recipe."""
        rest = (past for past in self._rest() if past.is_finished and not self._is_current(past))
        return sorted(past.number for past in rest)

    def take_over(self) -> None:
        """Begin to write in the sweep's folder, once the command has proved to be that sweep's.

        The old summary is kept only if it has jobs that the new one will lack.
        """
        if self._has_matched and self._ledger.is_writer and not self._claim.supersedes:
            self._claim.supersedes = not self.outdated()
            self._claim.take_over()

    def key(self, overrides: Sequence[str]) -> str:
        return self._known(tuple(overrides))[0]

    def _identify(self, overrides: Sequence[str]) -> tuple[str, Objective | None]:
        config, hydra = self._recipe(overrides)
        variables = {}
        with suppress(OmegaConfBaseException):
            variables = dict(hydra.job.env_set)
        with env_override(variables):
            key = key_of(config, hydra, self._job.document, self._job.cwd, self._claim.directory)
            return key, objective_of(config)

    def _recipe(self, overrides: Sequence[str]) -> tuple[DictConfig, Any]:
        """A job's config, and its `hydra` node. The slow part is done once for its groups."""
        groups = tuple(filter(self._loader.chooses_group, overrides))
        if groups not in self._composed:
            config, hydra = _split(self._loader.job_config(self._config, groups))
            self._composed[groups] = pickle.dumps(config), hydra  # it loads faster than it copies
        shared, hydra = self._composed[groups]
        if REFUSED not in (config := pickle.loads(shared)):
            with suppress(*COMPOSITION_ERRORS):
                apply_overrides(config, [each for each in overrides if each not in groups])
                return config, hydra
        return _split(self._loader.job_config(self._config, overrides))

    def _take(self, overrides: Sequence[str]) -> PastJob | None:
        alike = self._waiting.get(self.key(overrides))
        return alike.pop(0) if alike else None

    def _rest(self) -> list[PastJob]:
        return [past for alike in self._waiting.values() for past in alike]

    def _is_current(self, past: PastJob) -> bool:
        return self.key(past.overrides) == past.key

    def _keep(self, past: PastJob, overrides: Sequence[str]) -> Entry:
        self.kept.append(self._entry(past, overrides))
        return self.kept[-1]

    def _entry(self, past: PastJob, overrides: Sequence[str]) -> Entry:
        return Entry(
            number=past.number,
            directory=str(past.directory),
            overrides=list(overrides),
            objective=self._known(tuple(overrides))[1],
            ended=True,
        )

    def _is_free(self, number: int) -> bool:
        return number not in self._numbers and not _has_files(self._claim.directory / str(number))

    def _new_number(self) -> int:
        number = next(filter(self._is_free, self._next))
        self._numbers.add(number)
        return number

    def _in_folder(self, directory: Path) -> str:
        return path_override("hydra.sweep.subdir", directory.relative_to(self._claim.directory))

    def _free_folder(self, overrides: Sequence[str], number: int) -> list[str]:
        """An override for a new job whose `hydra.sweep.subdir` names an earlier job's folder."""
        written: Any = OmegaConf.to_container(self._config.hydra.sweep)
        if written["subdir"] == "${hydra.job.num}":
            return []
        config, hosts = self._loader.job_config(self._config, overrides), HydraConfig.instance().cfg
        config.hydra.job.num, config.hydra.job.id = number, str(number)
        try:
            HydraConfig.instance().set_config(config)
            folder = self._claim.directory / str(config.hydra.sweep.subdir)
        except OmegaConfBaseException:  # the launcher will meet that again
            return []
        finally:
            HydraConfig.instance().cfg = hosts
        if not _has_files(folder):
            return []
        beside = (
            folder / str(number) if folder == self._claim.directory else Path(f"{folder}-{number}")
        )
        return [path_override("hydra.sweep.subdir", beside)]


def _name(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def _split(config: DictConfig) -> tuple[DictConfig, Any]:
    recipe = copy.deepcopy(config)
    with open_dict(recipe):
        del recipe["hydra"]
    return recipe, config.hydra


def _has_files(folder: Path) -> bool:
    return folder.is_dir() and any(not each.name.startswith(".") for each in folder.iterdir())
