# Train a byte-level Llama at four times the width at which its rate was tuned, after a check
# that no layer's change grows with the width. Tune with `-m vars.width=32 optimizer.lr=...`.
# Needs the extra [transformers].    trainprep examples/llama_mup.yaml
mode: fit
vars: {width: 128}
model:
  _target_: transformers.LlamaForCausalLM
  config:
    _target_: transformers.LlamaConfig
    vocab_size: 256
    hidden_size: ${vars.width}
    intermediate_size: ${trainprep.calc:2 * ${vars.width}}
    num_attention_heads: ${trainprep.calc:${vars.width} // 16}
    num_hidden_layers: 2
data: {_target_: example_data.python_manual, length: 32}
batch: {size: 16}
stages:
  mup:
    base: [vars.width=32]
    coordinate_check: {key: vars.width, values: [32, 64, 128]}
  verify: {}
task: causal_lm
optimizer: {lr: 1e-2}
scheduler: linear
trainer: {max_epochs: 1}
