# @package _global_
# Replies of many tokens, for a few users at once.
workload: chat
cache_dtype: auto # auto, which is dtype, or fp8: it halves the KV cache, and rounds keys and values
shapes:
  context: 4096 # the most tokens in one conversation, its pictures and its reply included
  batch: 8 # the most conversations that run at once
  cache_tokens: null # the KV cache that they all share; by default one full context
  video_fps: 2 # the frames taken from each second of a clip
  video_frames: 768 # the most frames taken from a clip
  video_pixels: null # the pixel budget of a clip's frame, such as 640x360; by default max_pixels
