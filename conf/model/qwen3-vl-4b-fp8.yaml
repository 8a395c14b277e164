defaults: [qwen3-vl-4b, _self_]
source: Qwen/Qwen3-VL-4B-Instruct-FP8
geometry:
  quantization_config: {quant_method: fp8, weight_block_size: [128, 128]}
