# @package _global_
# Every dropout and drop-path rate becomes 0, also those that layers keep as plain numbers.
stages:
  no_dropout:
    kind: setattr
    before: verify
    rules:
      rates: {optional: true, set: {dropout_rates: 0}}
