# The model and recipe that `based compare` gives every layer. As it stands, it is BASED on text.
# A short convolution comes first, so that no layer fails at recall only for lack of a shift.
model:
  vocab_size: 264
  width: 32
  layers: [small_conv, taylor, window]
  mixers:
    taylor: {heads: 2, feature_dim: 4}
    window: {heads: 2, window: 8}
  per_layer:
    small_conv: {mlp: none}
  init_scale: 5
data: {tokenizer: bytes, length: 64}
optimizer:
  kind: muon
  learning_rate: 0.01
  warmup_steps: 30
  weight_decay: 0.01
  schedule: wsd
  final_fraction: 0
train: {steps: 600, batch_size: 16, log_every: 200, eval_tokens: 65536, keep_checkpoints: 1}
