# How near real kernels and collectives come to a device's nominal figures. The fields are explained
# in figures.py; docs/cost-model.md gives their origin.
ampere: &gpu
  matmul: 0.86
  fp8_matmul: 0.65
  attention: 0.66
  tuned_attention: 0.72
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
  contended_hop_s: 1.0e-6
  send_s: 50.0e-6
  dispatch_s: 500.0e-6
  exposure: 1.0
  step_s: 0.01
hopper:
  <<: *gpu
  matmul: 0.76
  attention: 0.42
  tuned_attention: 0.68
cdna3:
  <<: *gpu
  matmul: 0.50
  fp8_matmul: 0.48
  attention: 0.30
  tuned_attention: 0.40
  intra_node: 0.70
ascend:
  <<: *gpu
  matmul: 0.72
  attention: 0.40
  tuned_attention: 0.40
cpu:
  matmul: 0.80
  fp8_matmul: 0.80
  attention: 0.50
  tuned_attention: 0.50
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
  contended_hop_s: 1.0e-6
  send_s: 200.0e-6
  dispatch_s: 50.0e-6
  exposure: 10.0  # the core that computes also moves the bytes
  step_s: 0.001
