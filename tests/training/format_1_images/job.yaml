# Release 0.1 ran this, and read no images. Kept are its checkpoint of step 2, and its metrics.
model: {pretrained_model_name_or_path: base}
cluster: {device: cpu, devices_per_node: 1}
data: {path: rows.jsonl}
training: {seq_len: 48, global_batch_size: 2, precision: fp32, steps: 4, checkpoint_every: 2, output_dir: run, vision_tokens: 16}
optimizer: {name: sgd, lr: 0.1}
codegen: false
