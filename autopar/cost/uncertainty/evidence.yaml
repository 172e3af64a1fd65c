# scripts/fit_errors.py writes this file from published runs. evidence.py says what it means.
devices:
- a100-sxm-40gb
- a100-sxm-80gb
- ascend-910b
- b200-sxm-180gb
- gb200
- h100-96gb-500w
- h100-sxm-80gb
- h200-sxm-141gb
- rtx-3090
- rtx-4090
- rtx-a5000
time_spread: 0.095
reach:
  deepspeed:
    tp: 1
    cp: 16
    pp: 1
    ep: 1
    nodes: 4
    seq_len: 262144
    experts: 0
    experts without ep: 0
    fp8: 0
    offload: 1
    activation offload: 0
    LoRA: 0
  megatron:
    tp: 32
    cp: 8
    pp: 64
    ep: 64
    nodes: 384
    seq_len: 131072
    experts: 1
    experts without ep: 0
    fp8: 1
    offload: 0
    activation offload: 1
    LoRA: 0
  torchtitan:
    tp: 8
    cp: 4
    pp: 8
    ep: 64
    nodes: 128
    seq_len: 131072
    experts: 1
    experts without ep: 0
    fp8: 1
    offload: 0
    activation offload: 1
    LoRA: 1
  transformers:
    tp: 1
    cp: 1
    pp: 1
    ep: 1
    nodes: 1
    seq_len: 24576
    experts: 1
    experts without ep: 1
    fp8: 0
    offload: 1
    activation offload: 1
    LoRA: 1
memory:
  megatron:
    weights:
      states: 0.008
      activations: 0.069
      logits: 0.093
      buffers: 0.07
    mixture:
    - share: 0.872
      mean: -0.353
      sd: 1.0
    - share: 0.128
      mean: 9.296
      sd: 4.347
  torchtitan:
    weights:
      states: 0.036
      activations: 0.08
      logits: 0.12
      buffers: 0.258
    mixture:
    - share: 0.761
      mean: -0.124
      sd: 1.0
    - share: 0.239
      mean: -5.67
      sd: 1.807
  transformers:
    weights:
      states: 0.02
      activations: 0.052
      logits: 0.077
      buffers: 0.116
    mixture:
    - share: 0.885
      mean: 0.053
      sd: 1.0
    - share: 0.115
      mean: -0.527
      sd: 2.446
