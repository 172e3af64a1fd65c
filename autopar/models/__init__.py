"""Where a model comes from, how it is built, and the kernels that it runs on."""
