model:
  vocab_size: 257
  width: 4
  layers: [mine]
  depth: null
  mixers:
    mine: {kind: 'buffered_mixer:Buffered'}
  mlp: none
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
  train: [text.jsonl]
  weights: []
  eval: []
  test: []
  tokenizer: bytes
  text_field: text
  classes: []
  label_field: label
  length: 8
  isolate_documents: false
  seed: 42
optimizer: {learning_rate: 0.01, warmup_steps: 0, initial_rate: 1.0e-06, final_fraction: 0.1,
  hold_steps: 1, beta1: 0.9, beta2: 0.95, epsilon: 1.0e-08, weight_decay: 0.1, decay_all: false,
  clip_norm: 1.0}
train: {steps: 2, batch_size: 2, microbatches: 1, remat: none, seed: 1111, init_from: null,
  log_every: 1, eval_every: null, eval_tokens: null, stop_accuracy: null, checkpoint_every: 1000,
  keep_checkpoints: 3, max_failures: 10, peak_teraflops: null}
mesh: {data: null, fsdp: 1, tensor: 1, sequence: 1}
task: null
examples:
  train:
  - {}
  test: []
  test_count: 1000
  fresh: true
