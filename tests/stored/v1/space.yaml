version: 1
accelerator: {cp_size: 1, pp_size: 1, zero_stage: 3}
