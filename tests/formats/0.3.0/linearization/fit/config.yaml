model:
  vocab_size: 257
  width: 16
  layers: [attention, joined]
  depth: null
  mixers:
    attention: {kind: attention, heads: 2, kv_heads: 1, rotary_fraction: 1.0, 
        rotary_base: 10000.0, bias: false, dropout: 0.0, implementation: auto, 
        interpret: false, head_dim: null, output_bias: null, qk_norm: false, 
        norm_across_heads: false, norm_epsilon: 1e-05, output_gate: false, 
        score_scale: null, rotary_scaling: null}
    joined: {kind: joined, heads: 2, kv_heads: 1, rotary_fraction: 1.0, 
        rotary_base: 10000.0, bias: false, dropout: 0.0, implementation: auto, 
        interpret: false, head_dim: null, output_bias: null, qk_norm: false, 
        norm_across_heads: false, norm_epsilon: 1e-05, output_gate: false, 
        score_scale: null, rotary_scaling: null, window: 2, sinks: 1, 
        feature_dim: 2, subtract_mean: true}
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
  train: [../v1/text.jsonl]
  weights: []
  eval: []
  test: []
  tokenizer: linearization/tokenizer.json
  text_field: text
  classes: []
  label_field: label
  length: 8
  isolate_documents: false
  seed: 0
  format: auto
  prompt_field: null
  special_tokens: auto
  start_token: true
  strict: true
  required: false
optimizer: {learning_rate: 0.02, warmup_steps: 0, initial_rate: 1e-06, 
    final_fraction: 0.1, hold_steps: 1, beta1: 0.9, beta2: 0.95, epsilon: 1e-08, 
    weight_decay: 0.0, decay_all: false, clip_norm: 1.0, kind: adamw, momentum: 
    0.95, schedule: cosine, decay_steps: null}
train:
  steps: 4
  batch_size: 1
  microbatches: 1
  remat: none
  seed: 0
  init_from: null
  init_step: null
  strict_init: true
  log_every: 1
  eval_every: null
  eval_tokens: null
  stop_accuracy: null
  checkpoint_every: 16
  keep_checkpoints: 1
  max_failures: 10
  peak_teraflops: null
  freeze: ['*']
  unfreeze: [blocks.1.mixer.query_map, blocks.1.mixer.key_map, 
      blocks.1.mixer.taylor_bias]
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
lora:
  rank: 1
  alpha: 2.0
  targets: [blocks.1.mixer]
distill: null
