"""What trainprep assumes of Hydra's and OmegaConf's private parts. A failure names what changed."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml
from hydra import __version__, version
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError

from tests.helpers import command
from trainprep import RecipeError
from trainprep._compat import hydra as compat
from trainprep._recipe import load_recipe
from trainprep._recipe.compose import compose
from trainprep._recipe.files import Document
from trainprep._recipe.targets import instantiate


@pytest.fixture
def loader():
    ConfigStore.instance().store("compat", {"a": 1})
    with compat.version_base("1.3"):
        yield compat.ConfigLoaderImpl(compat.create_config_search_path(None))
    del ConfigStore.instance().repo["compat.yaml"]


def test_the_loader_composes_and_knows_its_groups(loader):
    assert loader.load_configuration("compat", ["a=2"], RunMode.RUN, False).a == 2
    assert loader.repository.group_exists("hydra/launcher")
    choices = loader.compute_defaults_list("compat", [], RunMode.MULTIRUN).overrides.known_choices
    assert choices["hydra/launcher"] == "basic"


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("run", "config_name task_function overrides"),
        ("multirun", "config_name task_function overrides"),
        ("get_mode", "config_name overrides"),
        ("show_cfg", "config_name overrides cfg_type package resolve"),
        ("show_info", "info config_name overrides"),
    ],
)
def test_the_hydra_objects_methods_take_what_we_pass(method, arguments):
    names = list(inspect.signature(getattr(compat.Hydra, method)).parameters)[1:]
    assert names[: len(arguments.split())] == arguments.split()


def test_a_run_takes_the_config_that_was_composed_for_its_mode(loader, monkeypatch):
    made, load = [], compat.ConfigLoaderImpl._load_configuration_impl

    def noted(*args, **options):
        made.append(load(*args, **options))
        return made[-1]

    monkeypatch.setattr(compat.ConfigLoaderImpl, "_load_configuration_impl", noted)
    hydra = compat.Hydra("app", loader)
    assert hydra.get_mode("compat", ["a=2"]) is None
    assert hydra.compose_config("compat", ["a=2"], RunMode.RUN) is made[0]
    assert hydra.compose_config("compat", ["a=2"], RunMode.RUN) is made[1]
    assert hydra.get_mode("compat", ["hydra.mode=RUN"]) == RunMode.RUN
    assert hydra.compose_config("compat", ["a=3"], RunMode.RUN).a == 3
    assert hydra.get_mode("compat", ["a=2,3", "hydra.mode=MULTIRUN"]) == RunMode.MULTIRUN


def test_a_file_source_is_found_by_its_scheme_and_reads_headers():
    Plugins.instance()
    source = compat.SourcesRegistry.instance().resolve("file")
    assert source.__module__ == compat.FileConfigSource.__module__  # plugins are imported twice
    assert compat.header_of("# @package _global_\r\na: 1") == {"package": "_global_"}


def test_the_yaml_loader_reads_exponents_as_numbers_and_dates_as_text():
    loaded = yaml.load(b"[1e-3, 2020-01-02]", compat.yaml_loader())
    assert loaded == [0.001, "2020-01-02"]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", ["${a}", r"\${a}", r"c:\\${a}\b", "{{ x }} $5"])
def test_a_target_gets_text_as_it_is_and_without_a_warning(text):
    inner = {"_target_": "builtins.dict", "text": text}
    config = {**inner, "list": [text], "mapping": {"a": text}, "made": inner}
    plain = {"text": text, "list": [text], "mapping": {"a": text}}
    assert instantiate(config, "key") == {**plain, "made": {"text": text}}
    assert instantiate({**config, "_recursive_": False}, "key") == {**plain, "made": inner}


def test_hydras_forbidden_targets_stay_forbidden():
    with pytest.raises(HydraException, match=r"builtins\.eval"):
        compat.instantiate({"_target_": "builtins.eval", "_args_": ["1"]})


def test_has_parent():
    config = OmegaConf.create({"inner": {}})
    assert compat.has_parent(config.inner) and not compat.has_parent(config)


def test_error_of():
    result, error = JobReturn(status=JobStatus.FAILED), OSError()
    result.return_value = error
    assert compat.error_of(result) is error


def test_the_version_base_is_put_back():
    before = version.getbase()
    with compat.version_base("1.2"):
        assert str(version.getbase()) == ("1.2" if __version__.startswith("1.3.") else before)
    assert version.getbase() is before


def test_a_resolver_is_watched_for_the_block_alone():
    config, calls = OmegaConf.create({"a": "${oc.env:NOT_SET_ANYWHERE,x}"}), []
    with compat.watching_resolver("oc.env", lambda *call: calls.append(call)):
        assert config.a == "x"
    assert config.a == "x"
    assert calls == [(("NOT_SET_ANYWHERE", "x"), "x")]
    with compat.watching_resolver("no.such", print):
        assert not OmegaConf.has_resolver("no.such")


def test_resolution_failure():
    with pytest.raises(InterpolationResolutionError) as caught:
        OmegaConf.create({"a": "${oc.env:NOT_SET_ANYWHERE}"})["a"]
    assert compat.resolution_failure(caught.value).startswith('"Environment variable')


def test_a_malformed_defaults_list_is_told_from_other_errors(loader):
    del ConfigStore.instance().repo["compat.yaml"]
    ConfigStore.instance().store("compat", {"defaults": [{"a": "b", "c": "d"}]})
    with pytest.raises(ValueError) as hydras:
        loader.load_configuration("compat", [], RunMode.RUN)
    with pytest.raises(ValueError) as other:
        int("x")
    assert compat.is_composition_error(hydras.value)
    assert not compat.is_composition_error(other.value)


def test_missing_key(loader):
    with pytest.raises(HydraException) as caught:
        loader.load_configuration("compat", ["b.c=1"], RunMode.RUN)
    assert compat.missing_key(caught.value) == "b.c"


def test_a_patched_sweep_is_wrapped_composes_once_and_keeps_no_configs(loader, tmp_path):
    events, compose = [], loader.load_sweep_config

    def counted(*args):
        events.append("compose")
        return compose(*args)

    def wrap(launcher):
        events.append("wrap")
        return launcher

    loader.load_sweep_config = counted
    overrides = ["a=1,2", f"hydra.sweep.dir={tmp_path}"]
    overrides += ["hydra/job_logging=none", "hydra/hydra_logging=none"]
    with compat.patched_sweeps(lambda config: events.append("start"), wrap):
        (results,) = compat.Hydra("test", loader).multirun("compat", lambda c: c.a, overrides)
    assert events == ["start", "wrap", "compose", "compose"]
    assert [(r.return_value, r.cfg, r.hydra_cfg) for r in results] == [
        (n, None, None) for n in (1, 2)
    ]
    assert "instantiate_sweeper" not in vars(Plugins.instance())


def test_submitits_jobs_are_found_from_the_error_of_a_lost_one(tmp_path, monkeypatch):
    import submitit
    from hydra_plugins.hydra_submitit_launcher.submitit_launcher import LocalLauncher

    class Lost(submitit.Job):
        def results(self):
            raise OSError

    jobs = [Lost(tmp_path, "0"), Lost(tmp_path, "1")]
    executor = SimpleNamespace(update_parameters=dict, map_array=lambda *args: jobs)
    monkeypatch.setattr(submitit, "AutoExecutor", lambda **options: executor)
    launcher = LocalLauncher(submitit_folder=str(tmp_path))
    launcher.config = OmegaConf.create({"hydra": {"sweep": {"dir": str(tmp_path)}}})
    with pytest.raises(OSError) as caught:
        launcher.launch([["a=1"], ["a=2"]], 0)
    assert compat.submitted_jobs(caught.value) is jobs
    assert compat.submitted_jobs(OSError()) == []


def test_a_jobs_files_are_held_back_and_the_sweeper_saves_none(loader, tmp_path):
    def job(config):
        return compat.held_back_configs()

    overrides = ["a=1", f"hydra.sweep.dir={tmp_path}", "hydra/hydra_logging=none"]
    compat.hold_back_job_files()
    with compat.patched_sweeps(lambda config: None, lambda launcher: launcher):
        ((result,),) = compat.Hydra("test", loader).multirun("compat", job, overrides)
    assert result.return_value[tmp_path / "0/.hydra/overrides.yaml"] == "- a=1\n"
    assert len(result.return_value) == 3 and list(tmp_path.rglob("*")) == [tmp_path / "0"]


def test_a_folder_that_hydra_cannot_make_is_told_from_other_errors(loader, tmp_path):
    (tmp_path / "file").touch()
    overrides = [f"hydra.run.dir={tmp_path}/file/run"]
    with pytest.raises(OSError) as caught:
        compat.Hydra("test", loader).run("compat", print, overrides, with_log_configuration=False)
    assert compat.folder_not_made(caught.value) == f"{tmp_path}/file/run"
    assert compat.folder_not_made(OSError()) is None


def test_resolvers_can_be_withheld_from_one_thread():
    config = OmegaConf.create({"a": "${compat.a:1}", "b": "${compat.b:x,2}"})
    for name in ("compat.a", "compat.b"):
        compat.register_resolver(name, lambda *args: "the host's")
    try:
        with compat.only_resolvers({"compat.a": lambda value: value + 1}) as refused:
            assert config.a == 2
            with pytest.raises(InterpolationResolutionError, match="not trusted"):
                config.get("b")
            with ThreadPoolExecutor(1) as other:
                assert other.submit(config.get, "b").result() == "the host's"
        assert refused == ["${compat.b:x,2}"]
        assert config.a == config.b == "the host's"
    finally:
        for name in ("compat.a", "compat.b"):
            OmegaConf.clear_resolver(name)


def test_a_tuple_in_a_hosts_config_is_checked_as_a_list_is():
    parts = ({"_target_": "torch.nn.Lineer"}, "${nope}")
    config = OmegaConf.create({"model": {"_target_": "torch.nn.Sequential", "_args_": parts}})
    with pytest.raises(RecipeError, match=r"(?s)_args_\.1: cannot resolve.*_args_\.0\._target_"):
        load_recipe(config)


@pytest.mark.skipif(__version__.startswith("1.3."), reason="aliases came with Hydra 1.4")
def test_an_alias_does_what_its_key_does():
    aliases = {"m": "model", "p": "stages.init.rules.a.path"}
    document = Document({"model": {"_target_": "mine.net", "w": 8}, "hydra": {"aliases": aliases}})
    assert compose(document, ["m=resnet18"]) == compose(document, ["model=resnet18"])
    with pytest.raises(RecipeError, match="would be read as the number 10"):
        compose(document, ["+p=1_0"])


@pytest.mark.skipif(__version__.startswith("1.3."), reason="only OmegaConf 2.4 can spell one")
@pytest.mark.parametrize("text", ["???", r"\???", "what???"])
def test_literal_question_marks_reach_a_target(text):
    assert instantiate({"_target_": "builtins.dict", "unknown": text}, "") == {"unknown": text}


@pytest.mark.slow
@pytest.mark.skipif(__version__.startswith("1.3."), reason="only Hydra 1.4 asks")
def test_the_command_asks_for_no_list_of_targets(tmp_path):
    recipe = {"mode": "plan", "model": {"_target_": "torch.nn.Identity"}}
    recipe["hydra"] = {
        "callbacks": {"mine": {"_target_": "hydra.experimental.callback.Callback"}},
        "job_logging": {
            "handlers": {"mine": {"class": "logging.NullHandler"}},
            "root": {},
        },
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    done = command("recipe.yaml", cwd=tmp_path)
    assert done.returncode == 0 and not done.stderr
