task: {kind: mqar, vocab_size: 8, length: 8, pairs: 2}
examples: {test_count: 4}
model:
  vocab_size: 8
  width: 8
  layers: [taylor]
  mixers: {taylor: {heads: 1, feature_dim: 2}}
train: {steps: 2, batch_size: 2}
