# One layer on function evaluation. Try --set task=permutation, or task=two_sum task.modulus=32.
task: {kind: evaluation, size: 16, queries: 8}
model:
  vocab_size: 64
  width: 32
  layers: [attention]
  mixers:
    attention: {heads: 1, rotary_fraction: 0}
    sparse: {heads: 1, rotary_fraction: 0, block: 4, selected: 1}
    linear: {heads: 1, feature_dim: 8}
    log_linear: {heads: 1, key_dim: 2, taps: 1}
  learned_positions: 32
  tied_head: false
  init_scale: 9
optimizer: {learning_rate: 0.005, warmup_steps: 20, final_fraction: 0.3}
train: {steps: 1500, batch_size: 32, log_every: 100, eval_every: 100, stop_accuracy: 0.995}
