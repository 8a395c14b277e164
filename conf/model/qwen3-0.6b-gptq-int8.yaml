defaults: [qwen3-0.6b, _self_]
source: Qwen/Qwen3-0.6B-GPTQ-Int8
geometry:
  quantization_config: {quant_method: gptq, bits: 8, group_size: 128}
