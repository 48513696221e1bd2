"""Hydra composition: the neutral settings, the recipe, its groups, and overrides."""

import threading
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra.core.config_search_path import SearchPathQuery
from hydra.core.config_store import ConfigStore
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainprep import _resolvers, conf
from trainprep._compat import hydra as compat
from trainprep._compat.hydra import ConfigLoaderImpl
from trainprep._protocol.options import LIST_FOR_MAPPING
from trainprep._recipe.best import spelled_out
from trainprep._recipe.blanks import blanks_in
from trainprep._recipe.files import Document, read_document
from trainprep._recipe.typed import check_overrides
from trainprep.core._errors import RecipeError, did_you_mean, problem

PACKAGED = Path(conf.__file__).parent
_NEUTRAL, _COMMAND = "/_neutral@_global_", "/_command@_global_"
_DEFAULTS_FORM = "Each entry is `group: option` or a file's name: `defaults: [model: resnet18]`."
# Hydra keeps its version base for the whole process.
_composing = threading.RLock()


class RecipeSource(compat.FileConfigSource):
    """A folder of groups, whose files are read as a recipe is, `.yml` too."""

    @staticmethod
    def scheme() -> str:
        return "trainprep"

    def _file(self, config_path: str) -> Path | None:
        names = (config_path + suffix for suffix in (".yaml", ".yml", ""))
        files = (Path(self.path, name) for name in names if name.endswith((".yaml", ".yml")))
        return next((file for file in files if file.is_file()), None)

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        assert file is not None
        document = read_document(file)
        header = compat.header_of(document.text)
        if header.get("package") == "_global_" and (blanks := list(blanks_in(document))):
            raise RecipeError(*map(document.located, blanks))
        return ConfigResult(self.provider, self.full_path(), as_config(document), header)


def as_config(document: Document) -> DictConfig:
    try:
        return OmegaConf.create(spelled_out(document.data))
    except OmegaConfBaseException as error:
        mistake = problem(str(error.full_key), str(error).splitlines()[0])
        raise RecipeError(document.located(mistake)) from None


@contextmanager
def composer(
    document: Document,
    overrides: Sequence[str],
    folders: Sequence[Path] = (),
    command: bool = False,
) -> Iterator[tuple[ConfigLoaderImpl, str]]:
    """Make `document` a primary config for the block, and word Hydra's errors as ours.

    Gives a loader, and the name that the document has in Hydra's store, which no file can shadow.
    The Hydra app that may be calling us is left alone.
    """
    _resolvers.register()
    compat.SourcesRegistry.instance().register(RecipeSource)
    search_path = compat.create_config_search_path(None)
    beside = [document.folder] if document.folder else []
    for folder in (*beside, *folders, PACKAGED):
        location = f"trainprep://{folder.resolve()}"
        search_path.prepend("trainprep", location, SearchPathQuery(provider="schema"))
    name, store = f"recipe_{uuid.uuid4().hex}", ConfigStore.instance()
    loader = ConfigLoaderImpl(search_path)
    try:
        with compat.version_base("1.3"):
            store.store(name, _primary(document, loader, name, overrides, command))
            yield loader, name
    except Exception as error:
        if not compat.is_composition_error(error):
            raise
        raise explained(error, loader, name, overrides) from error
    finally:
        store.repo.pop(f"{name}.yaml", None)


def with_null_groups(overrides: Sequence[str]) -> list[str]:
    """`data=null` as Hydra needs it written: it refuses null for a group, so each has a `none`."""
    spellings = {
        f"{file.parent.name}={null}": f"{file.parent.name}=none"
        for file in PACKAGED.glob("*/none.yaml")
        for null in ("null", "None")
    }
    return [spellings.get(override, override) for override in overrides]


def compose(document: Document, overrides: Sequence[str]) -> DictConfig:
    overrides = with_null_groups(overrides)
    with _composing, composer(document, overrides) as (loader, name):
        config = loader.load_configuration(name, list(overrides), RunMode.RUN, False)
    with open_dict(config):
        del config["hydra"]
    return config


def _primary(
    document: Document, loader: ConfigLoaderImpl, name: str, overrides: Sequence[str], command: bool
) -> DictConfig:
    """The document, with a defaults list that has the neutral settings and every chosen group."""
    config = as_config(document)
    overrides = compat.without_aliases(config, overrides)
    check_overrides(overrides)
    written = document.data.get("defaults") or []
    if not isinstance(written, list):
        mistake = problem("defaults", "must be a list.", _DEFAULTS_FORM)
        raise RecipeError(document.located(mistake))
    for key in ("stages", "trainer", "save", "vars"):  # Hydra cannot merge these over a mapping
        if isinstance(document.data.get(key), list):
            raise RecipeError(document.located(problem(key, *LIST_FOR_MAPPING)))
    last = [entry for entry in written if _overridden_group(entry)]  # Hydra wants these last
    defaults: list[Any] = [_NEUTRAL, _COMMAND] if command else [_NEUTRAL]
    defaults += [entry for entry in written if entry not in last]
    defaults += [] if "_self_" in defaults else ["_self_"]
    # No group has a default, so `override /trainer: cpu` may have nothing to override.
    known = _groups_in(defaults, loader, name) if last else {}
    for entry in [each for each in last if _overridden_group(each).lstrip("/") not in known]:
        last.remove(entry)
        plain = {key.removeprefix("override ").strip(): value for key, value in entry.items()}
        defaults.insert(defaults.index("_self_"), plain)

    # `model=timm` should work on any recipe, also one that has no such entry in its defaults.
    chosen = [
        override
        for override in OverridesParser.create().parse_overrides(list(overrides))
        if loader.repository.group_exists(override.key_or_group)
        and loader.get_group_options(override.key_or_group)
        and not (override.is_delete() or override.is_hydra_override())
        and not isinstance(override.value(), dict)
    ]
    known = _groups_in(defaults + last, loader, name) if chosen else {}
    for override in chosen:
        group = override.key_or_group
        if override.get_key_element() in known:
            continue
        if not override.is_add():
            defaults.append({override.get_key_element(): None})
        # A chosen model replaces the written one; merged, their arguments would mix.
        if group in ("model", "data") and "_target_" in (document.data.get(group) or {}):
            del config[group]
            if group == "model":
                config.pop("inputs", None)
    config.defaults = defaults + last
    return config


def _overridden_group(entry: Any) -> str:
    """`/trainer` for the defaults entry `override /trainer: cpu`, and nothing for other entries."""
    key = str(next(iter(entry), "")) if isinstance(entry, dict) else ""
    return key.removeprefix("override ").strip() if key.startswith("override ") else ""


def _groups_in(defaults: list[Any], loader: ConfigLoaderImpl, name: str) -> dict[str, Any]:
    """The groups that a defaults list reaches, directly or through the files that it names."""
    store = ConfigStore.instance()
    store.store(name, {"defaults": defaults})
    choices = loader.compute_defaults_list(name, [], RunMode.MULTIRUN).overrides.known_choices
    del store.repo[f"{name}.yaml"]
    return choices


def explained(
    error: Exception, loader: ConfigLoaderImpl, name: str, overrides: Sequence[str]
) -> RecipeError:
    """An error of Hydra's composition, with the key and the fix."""
    if isinstance(error, OverrideParseException):
        hint = "Write key=value, and quote a value with special characters: \"key='a=b (c)'\"."
        return RecipeError(problem(error.override, "is not a valid override.", hint))
    if isinstance(error, MissingConfigException) and error.missing_cfg_file:
        group, _, option = error.missing_cfg_file.rpartition("/")
        hint = did_you_mean(option, loader.get_group_options(group, ObjectType.CONFIG))
        return RecipeError(problem(group or "defaults", f"has no option {option!r}.", hint))
    if key := compat.missing_key(error):
        hints = _near_key(key, loader, name, overrides), f"To add the key, write +{key}=..."
        text = "is not in the recipe, so it cannot be overridden."
        return RecipeError(problem(key, text, *hints))
    text = (str(error) or str(error.__cause__)).replace(name, "the recipe")
    if not isinstance(error, (HydraException, OmegaConfBaseException)):
        return RecipeError(problem("defaults", text or "is malformed.", _DEFAULTS_FORM))
    cause = str(error.__cause__ or "").splitlines()[:1] if str(error) else []
    return RecipeError(problem("", *text.partition("\n\nConfig search")[0].splitlines(), *cause))


def _near_key(key: str, loader: ConfigLoaderImpl, name: str, overrides: Sequence[str]) -> str:
    groups = [o for o in overrides if loader.repository.group_exists(o.partition("=")[0])]
    try:
        config = loader.load_configuration(name, groups, RunMode.RUN)
    except HydraException:
        return ""
    node: Any = OmegaConf.to_container(config)
    for step in key.split("."):
        if not isinstance(node, dict):
            break
        if step not in node:
            return did_you_mean(step, map(str, node))
        node = node[step]
    return ""
