defaults: [qwen3-0.6b, _self_]
source: Qwen/Qwen3-0.6B-FP8
geometry:
  quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
