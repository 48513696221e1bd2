"""A LoRA epoch on MiniLM from a CSV file, against transformers' Trainer with PEFT.

The task is to tell from a docstring which package of Python's standard library it belongs to. Each
fit has a new process, and neither side writes weights.
"""

import ast
import csv
import json
import random
import resource
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks._harness import Row

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PACKAGES = ("asyncio", "email", "logging", "tkinter", "unittest")
ROWS = {"train": 800, "val": 250}
SEEDS = (0, 1, 2)
BATCH, LENGTH, RATE, RANK, ALPHA = 16, 32, 3e-3, 8, 16
#: When the epoch's first step began, and when its last one ended.
MARKS: list[float] = []


def docstrings(package: str) -> Iterator[str]:
    for file in sorted(Path(sysconfig.get_path("stdlib"), package).glob("*.py")):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
                yield " ".join((ast.get_docstring(node) or "").split())


def write_tables(folder: Path) -> None:
    draw, rows = random.Random(0), []
    for package in PACKAGES:
        texts = sorted(set(docstrings(package)) - {""})
        rows += [(text, package) for text in draw.sample(texts, min(len(texts), 250))]
    rows = draw.sample(rows, sum(ROWS.values()))
    for split, part in (("train", rows[: ROWS["train"]]), ("val", rows[ROWS["train"] :])):
        with (folder / f"{split}.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([("text", "label"), *part])


def mark(*_: object, **__: object) -> None:
    MARKS.append(time.perf_counter())


def ours(folder: Path, seed: int) -> float:
    from trainprep._cli import main

    marking = {"_target_": "hydra.utils.get_method", "path": f"{__name__}.mark"}
    clock = {"_target_": "pytorch_lightning.callbacks.LambdaCallback"}
    clock |= {"on_train_batch_start": marking, "on_train_batch_end": marking}
    rule = {"path": ["**.query", "**.value"], "r": RANK, "alpha": ALPHA}
    recipe = {
        "mode": "fit",
        "seed": seed,
        "model": {
            "_target_": "transformers.AutoModelForSequenceClassification.from_pretrained",
            "pretrained_model_name_or_path": str(folder / "model"),
            "num_labels": len(PACKAGES),
        },
        "data": {"_target_": "trainprep.data.table", "max_length": LENGTH}
        | {split: str(folder / f"{split}.csv") for split in ROWS},
        "batch": {"size": BATCH},
        "stages": {"lora": {"rules": {"attention": rule}}},
        "task": "classification",
        "optimizer": {"lr": RATE, "weight_decay": 0},
        "scheduler": {"name": "linear", "warmup": 0},
        "trainer": {"max_epochs": 1, "enable_checkpointing": False, "callbacks": [clock]},
        "save": {"weights": False},
    }
    file, run = folder / "recipe.yaml", folder / f"run{seed}"
    file.write_text(json.dumps(recipe))
    if status := main([str(file), f"hydra.run.dir={run}"]):
        sys.exit(status)
    return json.loads((run / "manifest.json").read_text())["metrics"]["val_accuracy"]


def theirs(folder: Path, seed: int) -> float:
    import peft
    import transformers

    class Clock(transformers.TrainerCallback):
        on_step_begin = on_step_end = staticmethod(mark)

    def tokenized(split: str) -> list[dict[str, object]]:
        with (folder / f"{split}.csv").open(newline="", encoding="utf-8") as file:
            texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
        tokens = tokenizer(list(texts), truncation=True, max_length=LENGTH)
        return [
            {key: column[at] for key, column in tokens.items()} | {"labels": PACKAGES.index(label)}
            for at, label in enumerate(labels)
        ]

    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder / "model", num_labels=len(PACKAGES)
    )
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["query", "value"], r=RANK, lora_alpha=ALPHA
    )
    arguments = transformers.TrainingArguments(
        str(folder / "trainer"),
        num_train_epochs=1,
        per_device_train_batch_size=BATCH,
        per_device_eval_batch_size=BATCH,
        learning_rate=RATE,
        max_grad_norm=0,
        seed=seed,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        peft.get_peft_model(base, config),
        arguments,
        train_dataset=tokenized("train"),
        processing_class=tokenizer,
        callbacks=[Clock()],
    )
    trainer.train()
    found = trainer.predict(tokenized("val"))
    return float((found.predictions.argmax(-1) == found.label_ids).mean())


def measured(way: str, folder: Path, seed: int) -> dict[str, float]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "benchmarks.lora", way, str(folder), str(seed)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stdout + done.stderr)
    return json.loads((folder / "result.json").read_text()) | {"whole": time.perf_counter() - start}


def run() -> Iterator[Row]:
    from huggingface_hub import hf_hub_download

    fits: dict[str, list[dict[str, float]]] = {"ours": [], "theirs": []}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_tables(folder)
        (folder / "model").mkdir()  # so that no fit waits for the hub
        for file in ("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"):
            (folder / "model" / file).symlink_to(hf_hub_download(MODEL, file))
        for seed in SEEDS:
            for way in list(fits)[:: -1 if seed % 2 else 1]:
                fits[way].append(measured(way, folder, seed))
    for key, work, unit, bound in (
        ("epoch", "a LoRA epoch", "s", 1),
        ("whole", "the whole process, with imports and validation", "s", None),
        ("peak", "peak memory", "MiB", 1),
    ):
        own, peer = (statistics.median(fit[key] for fit in each) for each in fits.values())
        detail = f"{own:.1f} against {peer:.1f} {unit}"
        yield Row(f"{work} / Trainer's", own / peer, bound, detail=detail)
    scores = [[fit["accuracy"] for fit in each] for each in fits.values()]
    gap = abs(statistics.mean(scores[0]) - statistics.mean(scores[1]))
    spread = max(*(max(each) - min(each) for each in scores), 1 / ROWS["val"])
    detail = " against ".join(", ".join(f"{score:.3f}" for score in each) for each in scores)
    yield Row("the gap in mean accuracy / the spread of the seeds", gap / spread, 1, detail=detail)


if __name__ == "__main__":
    way, folder, seed = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
    accuracy = {"ours": ours, "theirs": theirs}[way](folder, seed)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**20 if sys.platform == "darwin" else 2**10
    result = {"accuracy": accuracy, "epoch": MARKS[-1] - MARKS[0], "peak": peak}
    (folder / "result.json").write_text(json.dumps(result))
