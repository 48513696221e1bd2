# @package _global_
# GPT-2's initialisation: normal weights, with the N projections onto the residual stream scaled by
# 1 / sqrt(N). It also knows their names in Llama, GPT-NeoX, OPT and nn.TransformerEncoder.
stages:
  init:
    before: verify
    rules:
      weights: {scheme: normal, std: 0.02, bias: 0}
      norms: {type: norm, scheme: ones, bias: 0, optional: true}
      residual:
        path: 're:.*\.(c_proj|o_proj|down_proj|out_proj|attention\.dense|dense_4h_to_h|fc2|linear2)'
        scheme: normal
        std: ${..weights.std}
        scale: residual
