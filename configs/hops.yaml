# Three hops through addressed tables. The first 100 steps take one hop, and the next 100 up to two.
task: {kind: hops, steps: 3, size: 4, branches: 2}
examples:
  train:
    - {deepest: 1, count: 3200}
    - {deepest: 2, count: 3200}
    - {count: 1_000_000}
  test: [{}]
  test_count: 512
model:
  vocab_size: 112
  width: 48
  layers: [attention]
  depth: 3
  mixers:
    attention: {heads: 4, rotary_fraction: 0}
  mlp_width: 64
  learned_positions: 38
  init_scale: 10
optimizer: {kind: muon, learning_rate: 0.004, warmup_steps: 50, schedule: wsd, final_fraction: 0}
train: {steps: 3000, batch_size: 32, log_every: 200, eval_every: 200, stop_accuracy: 0.995}
