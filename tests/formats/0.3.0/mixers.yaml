# What `v1/export` lacks, and the two mixers whose defaults have changed since.
model:
  vocab_size: 8
  width: 8
  mlp_width: 8
  init_scale: 15
  base_width: 4
  layers:
    [taylor, joined, gated_taylor, rebased, gla, mamba2, delta_product, kimi_delta, canon_attention,
     parallel]
  per_layer: {taylor: {block: canon}, gla: {block: post_norm}}
  mixers:
    taylor: {heads: 2, feature_dim: 2, decay: true}
    joined: {heads: 2, feature_dim: 2, window: 2, sinks: 1}
    gated_taylor: {heads: 2, feature_dim: 2}
    rebased: {heads: 2, feature_dim: 2}
    gla: {heads: 2}
    mamba2: {heads: 2, state_dim: 2}
    delta_product: {heads: 1, key_dim: 4}
    kimi_delta: {heads: 2, key_dim: 4}
    canon_attention: {heads: 2}
    parallel: {mixers: {double_gated_conv: {}, window: {heads: 2, window: 2}}}
data: {tokenizer: dna}
