# The authors' data, model and recipe for Figures 2 and 3: 32 epochs of 707 steps.
task: {kind: mqar, vocab_size: 8192}
examples:
  fresh: false
  train:
    - {length: 64, pairs: 4, count: 100_000}
    - {length: 128, pairs: 8, count: 20_000}
    - {length: 256, pairs: 16, count: 20_000}
    - {length: 256, pairs: 32, count: 20_000}
    - {length: 256, pairs: 64, count: 20_000}
  test:
    - {length: 64, pairs: 4}
    - {length: 64, pairs: 8}
    - {length: 64, pairs: 16}
    - {length: 128, pairs: 32}
    - {length: 256, pairs: 64}
    - {length: 512, pairs: 128}
    - {length: 1024, pairs: 256}
model:
  vocab_size: 8192
  width: 64
  layers: [small_conv, taylor]
  mixers:
    taylor: {heads: 1, feature_dim: 16}
  mlp: identity
  norm: layer
  embedding_dropout: 0.1
  output_std: 0.02
optimizer:
  learning_rate: 0.00316
  warmup_steps: 0
  final_fraction: 0
  hold_steps: 707
  beta2: 0.999
  decay_all: true
  clip_norm: null
train:
  steps: 22_624
  batch_size: 256
  seed: 123
  log_every: 101
  eval_every: 707
  checkpoint_every: 2828
  keep_checkpoints: 1
  stop_accuracy: 0.99
