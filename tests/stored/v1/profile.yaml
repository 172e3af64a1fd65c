version: 1
device: cpu
nodes: 1
devices_per_node: 2
software: torch 2.13.0+cpu, fp32
rates:
  matmul_tflops: 0.0007827
  fp32_matmul_tflops: 0.02679
  attention_share: 0.4412
  memory_gb_per_s: 1.711
  intra_node_gb_per_s: 1.026
overheads:
  gather_share: 0.1724
  matmul_ramp: 7.797
  softmax_width: 10.38
  kernel_s: 0.0001727
  intra_node_latency_s: 0.0002304
  collective_s: 0.0004622
  send_s: 0.0003417
  step_s: 0.00104
fit_errors:
  memory: 0.194
  fp32_matmul: 0.105
  matmul: 0.068
  attention: 0.096
  collectives: 0.271
  steps: 0.05
