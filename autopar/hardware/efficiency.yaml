# How near real kernels and collectives come to a device's nominal figures. The fields are explained
# in catalog.py; docs/cost-model.md gives their origin.
ampere: &gpu
  matmul: 0.86
  fp8_matmul: 0.65
  attention: 0.76
  memory: 0.80
  intra_node: 0.78
  inter_node: 0.85
  matmul_ramp: 200
  softmax_width: 48
  kernel_s: 3.0e-6
  launch_s: 9.0e-6
  intra_node_latency_s: 1.5e-6
  inter_node_latency_s: 5.0e-6
  collective_s: 15.0e-6
  fabric_decay: 0.03
hopper:
  <<: *gpu
  matmul: 0.76
  attention: 0.70
cdna3:
  <<: *gpu
  matmul: 0.50
  fp8_matmul: 0.48
  attention: 0.30
  intra_node: 0.70
ascend:
  <<: *gpu
  matmul: 0.72
  attention: 0.45
cpu:
  matmul: 0.80
  fp8_matmul: 0.80
  attention: 0.50
  memory: 0.80
  intra_node: 0.80
  inter_node: 0.80
  matmul_ramp: 16
  softmax_width: 32
  kernel_s: 12.0e-6
  launch_s: 0.0
  intra_node_latency_s: 150.0e-6
  inter_node_latency_s: 150.0e-6
  collective_s: 200.0e-6
  fabric_decay: 0.0
