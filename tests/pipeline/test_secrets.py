"""The values of environment variables reach no file."""

import html
import json
import logging
from pathlib import Path
from urllib.parse import quote, quote_plus

import pytest
import pytorch_lightning as pl
import torch
import yaml

import trainprep
from tests.helpers import findings
from trainprep._cli import main
from trainprep._recipe.secrets import redacted, unredacted

SECRET = "Zq7Madeup/&<'\"\u00e9 x\\9Tail"
HERE = "tests.pipeline.test_secrets"


def spellings(text):
    escapes = (str, repr, ascii, json.dumps, quote, quote_plus, html.escape, str.lower, str.upper)
    return [*(escape(text) for escape in escapes), repr(text.encode()), repr(repr(text))]


class Module(pl.LightningModule):
    def __init__(self, token, folder="", epochs="", how=""):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Linear(2, 1)
        logging.getLogger("mine").warning("connecting with %r", token)
        if how == "raise":
            raise ValueError(" ".join(spellings(token)))

    def training_step(self, batch):
        return self.net(batch).sum()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

    def on_save_checkpoint(self, checkpoint):
        if self.hparams.how == "store":
            checkpoint["mine"] = self.hparams.token


class Saver(pl.callbacks.ModelCheckpoint):
    def on_train_start(self, *args):
        Saver.restored = self.best_model_path


SAVER = {"_target_": f"{HERE}.Saver", "dirpath": "out/${oc.env:Y}"}
RECIPE = {
    "mode": "fit",
    "model": {
        "_target_": f"{HERE}.Module",
        "token": "${oc.env:X}",
        "folder": "${oc.env:DATA}",
        "epochs": "${oc.env:EPOCHS}",
        "how": "",
    },
    "trainer": {"max_epochs": 1, "enable_autolog_hparams": True, "callbacks": [SAVER]},
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in {"X": SECRET, "Y": "k3-Madeup-77", "DATA": tmp_path, "EPOCHS": 3}.items():
        monkeypatch.setenv(name, str(value))

    def run(*overrides, recipe=RECIPE):
        Path("recipe.yaml").write_text(yaml.safe_dump(recipe))
        return main(["recipe.yaml", "hydra.run.dir=out", "hydra.sweep.dir=out", *overrides])

    return run


def leaks():
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert len(files) > 3
    return [path.name for path in files if b"madeup" in path.read_bytes().lower()]


def test_hyperparameters_and_a_dirpath(run, tmp_path):
    assert run("hydra.job.env_copy=[X]") == 0
    assert leaks() == []
    (first,) = Path("out").rglob("*.ckpt")
    saved = torch.load(first)["hyper_parameters"]
    assert saved == {"token": "${oc.env:X}", "folder": str(tmp_path), "epochs": "3", "how": ""}
    assert trainprep.load(first, trust=True).hparams.token == SECRET
    assert run(f"ckpt_path=out/${{oc.env:Y}}/{first.name}", "trainer.max_epochs=2") == 0
    assert leaks() == []
    assert Saver.restored == str(first.resolve())


@pytest.mark.parametrize("more", [[], pytest.param(["-m", "seed=0,1"], marks=pytest.mark.slow)])
def test_an_error_that_prints_it(run, more):
    assert run("model.how=raise", "hydra.job.env_copy=[X]", *more)
    assert leaks() == []


@pytest.mark.slow
def test_a_sweeps_config_never_holds_it(run, monkeypatch):
    monkeypatch.setattr("trainprep._cli.sweep.hide_in_sweeps_files", lambda folder: None)  # killed
    assert run("-m", "hydra.job.env_copy=[X]", "mode=plan,prep") == 0
    assert "madeup" not in Path("out/multirun.yaml").read_text().lower()


def test_a_log_never_holds_it(run, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    during = []
    monkeypatch.setattr(Module, "setup", lambda self, stage: during.append(leaks()))
    assert run("hydra/job_logging=default") == 0
    assert during == [[]]
    assert "connecting with '${oc.env:X}'" in Path("out/trainprep.log").read_text()


def test_the_hubs_requests_are_not_logged(run, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    names = ("httpx", "httpx2", "the_users")

    def log(self, stage):
        for name in names:
            logging.getLogger(name).info("from %s.", name)

    monkeypatch.setattr(Module, "setup", log)
    assert run("hydra/job_logging=default") == 0
    text = Path("out/trainprep.log").read_text()
    assert [name for name in names if f"from {name}." in text] == ["the_users"]


def test_the_password_of_a_url_is_hidden_alone():
    urls = {"A": "postgres://me:k3Madeup-7@db/x", "B": "postgres://postgres:postgres@db/x"}
    assert redacted("postgres refused k3Madeup-7", urls) == "postgres refused ${oc.env:A}"


def test_what_own_code_stores_is_a_warning(run):
    assert run("model.how=store") == 0
    found = findings(json.loads(Path("out/manifest.json").read_bytes()), "warning")
    (name,) = leaks()
    assert any(each["check"] == "secret_stored" and name in each["message"] for each in found)


def test_an_exported_config(run):
    model = {"_target_": f"{HERE}.language_model", "note": "${oc.env:X}"}
    assert run("save.format=pretrained", recipe={"model": model}) == 0
    assert leaks() == []
    assert json.loads(Path("out/pretrained/config.json").read_bytes())["note"] == "${oc.env:X}"


def language_model(note):
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1, vocab_size=9, note=note))


def test_a_plan_gets_its_values_back_and_harmless_ones_change_nothing(monkeypatch):
    monkeypatch.setenv("X", SECRET)
    plan = [SECRET, f"a {SECRET.lower()}", SECRET.upper()]
    stored = redacted({"plan": plan}, {"X": SECRET})["plan"]
    assert "madeup" not in str(stored).lower() and unredacted(stored, "") == plan
    record = {"path": "classifier", "summary": ["3 of BatchNorm2d, std 0.000125"]}
    harmless = {"A": "3", "B": "batchnorm", "C": "0.000125", "D": "classifier"}
    assert redacted(record, harmless) == record
