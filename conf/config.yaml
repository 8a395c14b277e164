# Every key that `python -m compile key=value` takes. `--help` prints these comments.
defaults:
  - model: qwen3-vl-2b
  - workload: score
  - _self_

model:
  base: null # the model that a LoRA adapter was trained on; by default the one that its config names
backend: auto # auto, triton, tensorrt, inductor or eager
vision:
  backend: null # the vision stage's own backend
  device: null # the vision stage's own device
language:
  backend: null # the language stage's own backend
  device: null # the language stage's own device
device: auto # auto, cpu, cuda, or one GPU of several, such as cuda:1
dtype: auto # auto, float16, bfloat16 or float32
quantize: none # none, int8 or int4: quantizes the text model's weights, or an already quantized checkpoint's LM head
tensor_parallel: 1 # splits the language model over this many GPUs, counted from its device; on a CPU, over processes
multiprocessors: null # tunes kernels on this many of the GPU's, such as 8 to stand in for an Orin Nano
shapes:
  images: [1280x720] # your cameras' sizes, which run fastest as they need no padding; any other size works too
  max_pixels: null # the pixel budget, such as 589824 or 1024x576; by default the largest size's, or the processor's if less
output: null # the package's folder; by default artifacts/ and the model's name
jobs: null # how many blocks to compile in parallel; by default as many as cores and free memory allow
frames: null # a folder of your own pictures: verification lists any whose answer differs from transformers'
max_frames: 32 # the most of them to check, evenly spread: each takes transformers a slow pass in FP32
prompt:
  question: null # what to ask about those frames
  choices: ["yes", "no"] # the answers to choose from
  instruction: null # text ahead of each frame
