# @package _global_
# Replies of many tokens, for many users of a large GPU. It takes every key of `chat`.
defaults:
  - chat
  - _self_

workload: throughput
shapes:
  batch: 256
  cache_tokens: 262144
