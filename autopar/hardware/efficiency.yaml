# How near real kernels and collectives come to a device's nominal figures. The fields are explained
# in figures.py; docs/cost-model.md gives their origin.
ampere: &gpu
  matmul: 0.768
  fp8_matmul: 0.60
  attention: 0.65  # FlashAttention-2, which is PyTorch's kernel too
  tuned_attention: 0.72
  cudnn_attention: 0.0
  cudnn_gain: 0.0
  flex_share: 0.85
  memory: 0.70
  intra_node: 0.83
  inter_node: 0.91
  host_link: 0.83
  gather_share: 1.0
  matmul_ramp: 207
  softmax_width: 62
  kernel_s: 3.0e-6
  launch_s: 11.7e-6
  intra_node_latency_s: 1.5e-6
  inter_node_latency_s: 5.0e-6
  collective_s: 15.0e-6
  fabric_decay: 0.02
  contended_hop_s: 2.0e-6
  send_s: 50.0e-6
  layer_s: 20.0e-6
  hooks_s: 0.0
  dispatch_s: 1.40e-3
  count_stall: 0.37
  exposure: 1.0
  dp_exposure: 1.0
  straggling: 0.0
  step_s: 0.01
hopper: &hopper
  <<: *gpu
  matmul: 0.628
  fp8_matmul: 0.586
  attention: 0.29
  tuned_attention: 0.74
  cudnn_attention: 0.58
  cudnn_gain: 1.6
# The H20 has a sixth of the H100's tensor rate and faster memory, so neither power nor operands limit it.
h20:
  <<: *hopper
  matmul: 0.90
  fp8_matmul: 0.90
  attention: 0.60
  tuned_attention: 0.85
  cudnn_gain: 0.0  # It runs cuDNN, at a rate that nobody has published.
  matmul_ramp: 48
  softmax_width: 16
blackwell: &blackwell
  <<: *gpu
  matmul: 0.460
  fp8_matmul: 0.628
  attention: 0.16
  tuned_attention: 0.55
  cudnn_attention: 0.47
  cudnn_gain: 2.7
  matmul_ramp: 292
  softmax_width: 90
# Blackwell Ultra computes exponentials twice as fast, which halves the softmax.
blackwell_ultra:
  <<: *blackwell
  softmax_width: 45
cdna3:
  <<: *gpu
  matmul: 0.45
  fp8_matmul: 0.43
  attention: 0.22
  tuned_attention: 0.40
  flex_share: 0.0
  intra_node: 0.70
ascend:
  <<: *gpu
  matmul: 0.577
  attention: 0.35
  tuned_attention: 0.35
  flex_share: 0.0
# Cards on PCIe without a peer-to-peer path. NCCL copies their traffic through host memory, with kernels
# that keep processors busy all the while, so it is slow and little of it hides behind work.
workstation: &through_host
  <<: *gpu
  matmul: 0.69
  attention: 0.58
  tuned_attention: 0.58
  flex_share: 0.0
  memory: 0.87
  intra_node: 0.20
  dp_exposure: 7.3
  matmul_ramp: 96
  softmax_width: 32
  intra_node_latency_s: 10.0e-6
# A GeForce card accumulates in fp32 at half of its tensor cores' rate, so neither power nor operands limit it.
geforce:
  <<: *through_host
  matmul: 0.96
  fp8_matmul: 0.85
  attention: 0.87
  tuned_attention: 0.87
  matmul_ramp: 48
  softmax_width: 16
# These have 70 to 150 W, which holds their clocks far below the data sheet's under a steady load.
low_power: &low_power
  <<: *through_host
  matmul: 0.52
  fp8_matmul: 0.50
  attention: 0.45
  tuned_attention: 0.45
# FlashAttention needs Ampere. PyTorch falls back to its slower memory-efficient kernel.
turing:
  <<: *low_power
  matmul: 0.40
  attention: 0.18
  tuned_attention: 0.18
cpu:
  matmul: 0.80
  fp8_matmul: 0.80
  attention: 0.50
  tuned_attention: 0.50
  cudnn_attention: 0.0
  cudnn_gain: 0.0
  flex_share: 0.0
  memory: 0.80
  intra_node: 0.80
  inter_node: 0.80
  host_link: 0.80
  gather_share: 0.4  # gloo scatters by reducing everything, and gathers through a copy
  matmul_ramp: 16
  softmax_width: 32
  kernel_s: 12.0e-6
  launch_s: 0.0
  intra_node_latency_s: 150.0e-6
  inter_node_latency_s: 150.0e-6
  collective_s: 200.0e-6
  fabric_decay: 0.0
  contended_hop_s: 1.0e-6
  send_s: 200.0e-6
  layer_s: 300.0e-6
  hooks_s: 1.0e-3
  dispatch_s: 50.0e-6
  count_stall: 1.0
  exposure: 10.0  # the core that computes also moves the bytes
  dp_exposure: 1.0
  straggling: 0.0
  step_s: 0.001
