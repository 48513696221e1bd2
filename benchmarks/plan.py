"""`mode=plan` on a Llama of 70B parameters, against importing torch and the model's class."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks._harness import Row, median_seconds

RECIPE = """
model:
  _target_: transformers.LlamaForCausalLM
  config:
    _target_: transformers.LlamaConfig
    vocab_size: 128256
    hidden_size: 8192
    intermediate_size: 28672
    num_hidden_layers: 80
    num_attention_heads: 64
    num_key_value_heads: 8
inputs:
  input_ids: {shape: [1, 128], dtype: int64, high: 128256}
stages:
  init:
    rules:
      weights: {type: [linear, embedding], scheme: normal, std: 0.02}
      norms: {type: norm, scheme: ones}
  freeze:
    kind: setattr
    rules:
      table: {type: embedding, set: {requires_grad: false}}
  verify: {}
"""
IMPORTS = "import torch; from transformers import LlamaForCausalLM"
# A child starts with its parent's peak, so it is measured from this small process.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
PLANS = {"70B Llama": [], "70B Llama cut at layer 39": ["+stages.prune.fetch=model.layers.39"]}


def peak_bytes(*arguments, cwd):
    command = [sys.executable, "-c", MEASURE, sys.executable, *arguments]
    return int(subprocess.check_output(command, cwd=cwd)) * (
        1 if sys.platform == "darwin" else 1024
    )


def run(rounds=3):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "llama.yaml").write_text(RECIPE)
        plan = ["-m", "trainprep", "llama.yaml", "mode=plan", "hydra.run.dir=out"]
        commands = {"imports": ["-c", IMPORTS], **{k: [*plan, *v] for k, v in PLANS.items()}}
        peaks = {}

        def work(name):
            return lambda: peaks.update({name: peak_bytes(*commands[name], cwd=folder)})

        imports, *plans = median_seconds(*map(work, commands), rounds=rounds, warmup=0)
        manifest = json.loads(Path(folder, "out/manifest.json").read_text())
    assert manifest["status"] == "passed" and manifest["parameters"]["before"] > 70e9
    for name, seconds in zip(PLANS, plans, strict=True):
        detail = f"{seconds:.1f} s against {imports:.1f} s"
        yield Row(f"plan, {name}: time over the imports'", seconds / imports, 2, detail=detail)
        detail = f"the imports take {peaks['imports'] / 1e9:.2f}"
        yield Row(f"plan, {name}: peak memory in GB", peaks[name] / 1e9, 1.5, detail=detail)
