# Plans that `autopar export --to hyper-parallel` can write. Use it with `engine: torch`.
version: 1
accelerator:
  pp_schedule: [gpipe, 1f1b, interleaved_1f1b]
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
  recompute: [none, selective, full]
