# @package _global_
# The Vision Transformer's initialisation in DeiT and timm, which truncate at the values -2 and 2
# and leave the patch embedding as constructed. Also for torchvision's and transformers' ViT.
stages:
  init:
    before: verify
    rules:
      linears:
        type: [linear, attention]
        scheme: trunc_normal
        std: 0.02
        low: -2
        high: 2
        bias: 0
      norms: {type: norm, scheme: ones, bias: 0}
      tokens:
        param: 're:(cls|class|dist|reg)_token|pos_embed(ding)?|position_embeddings'
        optional: true
        scheme: trunc_normal
        std: 0.02
        low: -2
        high: 2
