# @package _global_
# Xavier input weights and orthogonal recurrent weights, gate by gate, and an open forget gate.
stages:
  init:
    before: verify
    rules:
      inputs: {type: rnn, scheme: xavier_uniform, bias: 0, forget_bias: 1}
      recurrent: {type: rnn, param: weight_hh*, scheme: orthogonal}
