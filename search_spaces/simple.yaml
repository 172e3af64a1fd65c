# Plans that are easy to carry to any trainer: all nodes, no context parallelism, plain 1F1B,
# and one kind of recomputation for every layer.
version: 1
accelerator:
  cp_size: 1
  pp_schedule: 1f1b
  recompute: [none, selective, full]
idle_share: 0
