# Plans that `autopar export --to torchtitan` can write. Use it with `engine: torchtitan`.
version: 1
accelerator:
  zero_stage: [2, 3]
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
  loss_parallel: true
  recompute: [none, selective, full]
overrides:
  loss:
    - none
    - {match: "*", replace_module: {_target_: autopar.modules.ChunkedLoss}}
offer_if_logits_exceed: {loss: 0.08}
