defaults: [qwen3-0.6b, _self_]
source: Qwen/Qwen3-Embedding-0.6B
implies: {workload: embed}
geometry:
  max_position_embeddings: 32768
