model: {vocab_size: 8, width: 4, layers: [small_conv], mlp: none}
data: {train: [bases.txt], eval: [bases.txt], tokenizer: dna, length: 8}
optimizer: {learning_rate: 0.05}
train: {steps: 6, batch_size: 2, log_every: 1, checkpoint_every: 100}
