model:
  vocab_size: 8
  width: 8
  layers: [taylor]
  depth: null
  mixers:
    taylor: {kind: taylor, heads: 1, feature_dim: 2, decay: false, decay_exponent: -3.0,
      implementation: auto, interpret: false}
  mlp: swiglu
  mlp_width: null
  norm: rms
  final_norm: null
  norm_epsilon: 1.0e-05
  tied_head: true
  learned_positions: null
  dropout: 0.0
  embedding_dropout: 0.0
  output_std: null
  init_scale: 1.0
  dtype: float32
data:
  train: []
  weights: []
  eval: []
  test: []
  tokenizer: bytes
  text_field: text
  classes: []
  label_field: label
  length: 2048
  isolate_documents: false
  seed: 0
optimizer: {learning_rate: 0.02, warmup_steps: null, initial_rate: 1.0e-06, final_fraction: 0.1,
  hold_steps: 1, beta1: 0.9, beta2: 0.95, epsilon: 1.0e-08, weight_decay: 0.1, decay_all: false,
  clip_norm: 1.0}
train: {steps: 6, batch_size: 2, microbatches: 1, remat: none, seed: 0, init_from: null,
  log_every: 10, eval_every: null, eval_tokens: null, stop_accuracy: null, checkpoint_every: 1000,
  keep_checkpoints: 3, max_failures: 10, peak_teraflops: null}
mesh: {data: null, fsdp: 1, tensor: 1, sequence: 1}
task: {kind: mqar, vocab_size: 8, length: 8, pairs: 2, power: 0.01, filler: any}
examples:
  train:
  - {}
  test: []
  test_count: 4
  fresh: true
