# For long sequences: one at a time, and a loss that never holds all of its logits.
version: 1
accelerator:
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
training:
  micro_batch_size: 1
overrides:
  loss:
    - none
    - {match: "*", replace_module: {_target_: autopar.modules.ChunkedLoss, chunks: [8, 32]}}
