# A few minutes on two cores.
model:
  vocab_size: 264
  width: 192
  layers: [conv, taylor, window, conv]
  mixers:
    taylor: {heads: 3, feature_dim: 16}
    window: {heads: 3, window: 32}
data: {tokenizer: bytes, length: 256}
optimizer: {learning_rate: 0.004, warmup_steps: 30}
train: {steps: 400, batch_size: 8, checkpoint_every: 200, eval_every: 100, eval_tokens: 32_768}
