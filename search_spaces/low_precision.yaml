# The default plans, with and without float8 in the layers' linears. Float8 changes the mathematics,
# and is offered only on devices that have units for it.
version: 1
accelerator:
  pp_virtual_stages: [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24]
overrides:
  linears:
    - none
    - match: "*"
      replace_module: {_target_: autopar.modules.LowPrecisionLinear, low_precision_dtype_scheme: fp8}
