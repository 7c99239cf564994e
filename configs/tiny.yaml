# Trains in seconds. Its one head is 64 wide, so that the fused kernels take it too.
model:
  vocab_size: 264
  width: 64
  layers: [conv, taylor, window]
  mixers:
    taylor: {heads: 1, feature_dim: 16}
    window: {heads: 1, window: 16}
data: {tokenizer: bytes, length: 64}
optimizer: {learning_rate: 0.005, warmup_steps: 5}
train: {steps: 50, batch_size: 8, log_every: 5, checkpoint_every: 25, eval_tokens: 8192}
