# Plans that `autopar export --to megatron` can write. Use it with `engine: megatron`.
version: 1
accelerator:
  cp_method: gather_kv
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
  sequence_parallel: true
  loss_parallel: true
  recompute: [none, selective, full]
