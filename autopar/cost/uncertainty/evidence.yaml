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
      states: 0.009
      activations: 0.08
      logits: 0.09
      buffers: 0.071
    mixture:
    - share: 0.872
      mean: -0.406
      sd: 1.0
    - share: 0.128
      mean: 8.68
      sd: 4.1
  torchtitan:
    weights:
      states: 0.037
      activations: 0.082
      logits: 0.125
      buffers: 0.248
    mixture:
    - share: 0.744
      mean: -0.119
      sd: 1.0
    - share: 0.256
      mean: -7.265
      sd: 1.746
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
