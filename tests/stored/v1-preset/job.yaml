# Release 0.1 trained this with its bundle, which was edited by hand. unbroken.jsonl is of a run that never stopped.
model:
  pretrained_model_name_or_path: mistral-7b
  config_overrides:
    {num_hidden_layers: 1, hidden_size: 8, intermediate_size: 16, num_attention_heads: 2, num_key_value_heads: 2,
     head_dim: 4, vocab_size: 32}
cluster: {device: cpu, devices_per_node: 2}
training: {seq_len: 8, global_batch_size: 2, precision: fp32, steps: 4, checkpoint_every: 2, output_dir: run}
optimizer: {name: sgd, lr: 0.1}
data: {path: rows.jsonl}
accelerator: {tp_size: 2, sequence_parallel: true}
