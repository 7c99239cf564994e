# BASED near the paper's 48.8M parameters for DNA, on 10B bases. The paper does not give its shape.
model:
  vocab_size: 16
  width: 512
  layers: [conv, taylor, window, conv, conv]
  depth: 15
  mixers:
    taylor: {heads: 8, feature_dim: 16}
    window: {heads: 8, window: 64}
  mlp_width: 1280
  dtype: bfloat16
data: {tokenizer: dna, length: 8192}
train: {steps: 19_074, batch_size: 64, remat: full, eval_tokens: 16_000_000}
