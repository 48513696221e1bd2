# @package _global_
# He initialisation for ResNets, with each block's last scale at zero so that it starts as the
# identity. For torchvision's and timm's ResNet, ResNeXt and Wide ResNet.
stages:
  init:
    before: verify
    rules:
      convs: {type: conv, scheme: kaiming_normal, activation: relu, fan_mode: fan_out, bias: 0}
      norms: {type: norm, scheme: ones, bias: 0}
      last_scales:  # bn2 of a BasicBlock, bn3 of a Bottleneck
        type: norm
        path: 're:(.*\.)?layer\d+\.\d+\.bn\d+'
        only_last: true
        scheme: zeros
      classifier: {type: linear, scheme: normal, std: 0.01, bias: 0, optional: true}
