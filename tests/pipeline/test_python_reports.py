"""What `prepare` and the callbacks log, show and write."""

import json
import pickle
from html.parser import HTMLParser

import fsspec
import pytest
import pytorch_lightning as pl
from torch import nn

import trainprep
from tests.pipeline.lightning_parts import INIT, Lit, Net, fit, loader, recipe, trainer


class Finds(trainprep.Stage):
    effect = "check"

    def __init__(self, severity="warning", word="<b>odd</b>"):
        self.severity, self.word = severity, word

    def plan(self, model, context):
        return {"findings": [trainprep.finding("mine", self.severity, "fc", self.word)]}


def finds(**options):
    return {"_target_": f"{__name__}.Finds", **options}


def test_prepare_logs_each_warning_once_also_if_it_fails(caplog, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_0123456789abcdef")
    stages = recipe(first=finds(word="${oc.env:MY_TOKEN}"), second=finds(severity="error"))
    with pytest.raises(trainprep.CheckFailed):
        trainprep.prepare(stages, Net())
    (logged,) = caplog.records
    assert (logged.name, logged.levelname) == ("trainprep", "WARNING")
    assert "stages.first: fc: " in logged.message and "0123456789" not in logged.message


def test_a_result_shows_itself_and_writes_its_report(tmp_path):
    result = trainprep.prepare(recipe(init=INIT, mine=finds()), Net())
    result = pickle.loads(pickle.dumps(result))
    assert repr(result) == "<trainprep.Result: Net, passed, 189 parameters, 1 warning>"
    tags = {}
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.update({tag: dict(attributes)})
    parser.feed(result._repr_html_())
    assert list(tags) == ["pre", "details", "summary", "iframe"]
    assert "<style>" in tags["iframe"]["srcdoc"] and "sandbox" in tags["iframe"]
    assert result.write_report(tmp_path / "new") == tmp_path / "new/report.html"
    page = result.write_report(str(tmp_path / "a.html")).read_text(encoding="utf-8")
    assert "&lt;b&gt;odd" in page and "scheme: normal" in page
    with pytest.raises(trainprep.TrainprepError, match="could not be written"):
        result.write_report(tmp_path / "a.html/b.html")


def test_a_fit_writes_into_the_log_folder_before_it_trains(tmp_path):
    class Early(pl.Callback):
        def on_train_batch_start(self, trainer, *args):
            assert (tmp_path / "logs/version_0/report.html").is_file()

    logger = pl.loggers.CSVLogger(tmp_path, "logs")
    module, made = fit(recipe(init=INIT, guard={}), more=[Early()], logger=logger)
    file = tmp_path / "logs/version_0/manifest.json"
    assert json.loads(file.read_text()) == made.callbacks[0].manifest
    assert "watched 4 steps" in file.read_text()
    made.validate(module, loader(), verbose=False)
    assert "watched 4 steps" in file.read_text()


@pytest.mark.parametrize(
    ("stages", "status"),
    [({"mine": finds(severity="error")}, "failed"), ({"prune": {"fetch": "nothing"}}, "error")],
)
def test_a_failure_replaces_an_earlier_fits_files(tmp_path, stages, status):
    fit(recipe(init=INIT), default_root_dir=tmp_path)
    with pytest.raises(trainprep.TrainprepError):
        fit(recipe(**stages), default_root_dir=tmp_path)
    assert json.loads((tmp_path / "manifest.json").read_text())["status"] == status
    assert sorted(path.name for path in tmp_path.iterdir()) == ["manifest.json", "report.html"]


def test_two_recipes_in_a_remote_folder(tmp_path):
    module, url = Lit(), f"memory://{tmp_path.name}"
    module.critic = nn.Linear(2, 2)
    both = [trainprep.Callback(recipe(init=INIT), root) for root in ("net", "critic")]
    trainer(both, default_root_dir=url).fit(module, loader())
    system = fsspec.filesystem("memory")
    assert json.loads(system.cat_file(f"{url}/manifest-critic.json"))["model"] == "Linear"
    assert b"Net" in system.cat_file(f"{url}/report-net.html") and len(system.ls(url)) == 4
    system.rm(url, recursive=True)


def test_a_trainer_that_logs_nowhere_gets_no_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fit(recipe(init=INIT))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["manifest.json", "report.html", "."])
def test_a_file_in_the_way_is_kept_and_the_fit_goes_on(tmp_path, caplog, name):
    mine = tmp_path / "log" / name
    mine.parent.mkdir(exist_ok=True)
    mine.write_text('{"mine": 1}')
    _, made = fit(recipe(guard={}), default_root_dir=tmp_path / "log")
    assert made.global_step == 4 and mine.read_text() == '{"mine": 1}'
    assert caplog.text.count("not up to date") == 1
