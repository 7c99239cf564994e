# Two-step composition, in under a minute. `based train` says if a larger task outgrows the model.
task: {kind: composition, steps: 2, size: 8, branches: [2], supervision: intermediate}
model:
  vocab_size: 16
  width: 32
  layers: [attention]
  depth: 3
  mixers:
    attention: {heads: 4, rotary_fraction: 0}
    taylor: {heads: 4, feature_dim: 4}
  learned_positions: 32
  tied_head: false
  init_scale: 9
optimizer: {learning_rate: 0.003, warmup_steps: 20, final_fraction: 0.3}
train: {steps: 3000, batch_size: 64, log_every: 100, eval_every: 200, stop_accuracy: 0.995}
