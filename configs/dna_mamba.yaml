# Mamba near the paper's 46.1M parameters for DNA. The paper does not give its shape.
model:
  vocab_size: 16
  width: 512
  layers: [mamba]
  depth: 27
  mlp: none
  dtype: bfloat16
data: {tokenizer: dna, length: 1024}
train: {steps: 19_074, batch_size: 512, remat: full, eval_tokens: 16_000_000}
