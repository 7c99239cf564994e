model:
  vocab_size: 8
  width: 4
  layers: [mine]
  depth: null
  mixers:
    mine: {kind: begun:Centred, rate: 0.5}
  block: pre_norm
  mlp: none
  mlp_width: null
  norm: rms
  final_norm: null
  per_layer: {}
  norm_epsilon: 1e-05
  tied_head: true
  learned_positions: null
  dropout: 0.0
  embedding_dropout: 0.0
  output_std: null
  init_scale: 1.0
  dtype: float32
  mlp_bias: false
  embedding_scale: 1.0
  residual_scale: 1.0
  logit_scale: 1.0
  base_width: null
data:
  train: [bases.txt]
  weights: []
  eval: [bases.txt]
  test: []
  tokenizer: dna
  text_field: text
  classes: []
  label_field: label
  length: 8
  isolate_documents: false
  seed: 42
  format: auto
  prompt_field: null
  special_tokens: auto
  start_token: true
  strict: true
  required: false
optimizer: {learning_rate: 0.05, warmup_steps: null, initial_rate: 1e-06, 
    final_fraction: 0.1, hold_steps: 1, beta1: 0.9, beta2: 0.95, epsilon: 1e-08, 
    weight_decay: 0.1, decay_all: false, clip_norm: 1.0, kind: adamw, momentum: 
    0.95, schedule: cosine, decay_steps: null}
train:
  steps: 6
  batch_size: 2
  microbatches: 1
  remat: none
  seed: 1111
  init_from: null
  init_step: null
  strict_init: true
  log_every: 1
  eval_every: null
  eval_tokens: null
  stop_accuracy: null
  checkpoint_every: 100
  keep_checkpoints: 3
  max_failures: 10
  peak_teraflops: null
  freeze: []
  unfreeze: []
  branch_from: null
  branch_step: null
  branch_optimizer: true
  require_causal: true
  wandb_project: null
  stop_gain: null
  min_steps: 0
  diagnostics_every: null
  update_variables: true
mesh: {data: null, fsdp: 1, tensor: 1, sequence: 1}
task: null
examples:
  train:
  - {}
  test: []
  test_count: 1000
  fresh: true
lora: null
distill: null
