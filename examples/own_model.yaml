# docs/models.md has the commands that train it.
model: {name: own-model, module: own_model.py}
cluster: {device: cpu, devices_per_node: 4}
training: {seq_len: 32, global_batch_size: 8, micro_batch_size: 2, precision: fp32, steps: 20}
optimizer: {name: adamw, lr: 3.0e-3}
data: {path: ../studies/counting.jsonl}
accelerator: {tp_size: 2, pp_size: 2}
