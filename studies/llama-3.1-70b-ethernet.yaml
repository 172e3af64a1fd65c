# Llama 3.1 70B on eight nodes of eight H100s, each of which has one 100 Gb/s network port.
model: {pretrained_model_name_or_path: llama-3.1-70b}
cluster: {device: h100-sxm-80gb, nodes: 8, devices_per_node: 8, node_network_gb_per_s: 100Gb/s}
training: {seq_len: 4096, global_batch_size: 512}
optimizer: {name: adamw}
