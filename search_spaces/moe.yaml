# For mixtures of experts: either experts kernel, and fused projections for their narrow layers.
version: 1
accelerator:
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
overrides:
  experts:
    - none
    - {match: "*", replace_module: {_target_: autopar.modules.Experts, implementation: loop}}
  projections:
    - none
    - {match: "*", replace_module: {_target_: autopar.modules.FusedProjections}}
