"""The `chat` workload: replies of many tokens, from a paged KV cache, with continuous batching."""
