# Recall at its smallest, in seconds, with the model of the paper's synthetic experiments.
# Try --set model.layers.1=attention, or window.
task: {kind: mqar, vocab_size: 32, length: 16, pairs: 4}
model:
  vocab_size: 32
  width: 32
  layers: [small_conv, taylor]
  mixers:
    taylor: {heads: 1, feature_dim: 8}
    attention: {heads: 1, rotary_fraction: 0, bias: true}
    window: {heads: 1, rotary_fraction: 0, bias: true, window: 4}
  mlp: identity
  norm: layer
  embedding_dropout: 0.1
  output_std: 0.02
optimizer:
  learning_rate: 0.03
  warmup_steps: 0
  final_fraction: 1
  beta2: 0.999
  decay_all: true
  clip_norm: null
train: {steps: 800, batch_size: 64, log_every: 25, eval_every: 50, stop_accuracy: 0.98}
