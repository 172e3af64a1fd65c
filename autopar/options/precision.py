"""The options that say in which number formats a run stores and computes. All change its numbers."""

from autopar.options.option import Option

OPTIONS = (
    Option(
        key="training.dtypes.master_weights",
        meaning="The copy of the weights that the optimizer updates. With `none`, trained weights are "
        "stored and updated in the compute precision. Gradients must then be `bf16` too, and on "
        "`torchtitan` the moments",
        level="candidate",
        values=("fp32", "none"),
        opt_in=True,
        ranking=("none", "fp32"),
    ),
    Option(
        key="training.dtypes.gradients",
        meaning="The format in which gradients are summed and stored. Beside master weights, `torch` sums "
        "them in this format but stores them in fp32. `torchtitan` reduces them in fp32 either way",
        level="candidate",
        # They have no ranking, since an optimizer that copies bf16 gradients into fp32 may need more memory.
        values=("fp32", "bf16"),
        opt_in=True,
    ),
    Option(
        key="training.dtypes.optimizer_states",
        meaning="The format of the optimizer's moments",
        level="candidate",
        values=("fp32", "bf16", "int8"),
        # They have no ranking, since narrower moments may be slower to update.
        opt_in=True,
    ),
    Option(
        key="training.dtypes.fp8_weights",
        meaning="Under precision fp8, store and gather the layers' matrices in float8",
        level="candidate",
        values=(False, True),
        opt_in=True,
        ranking=(True, False),
    ),
    Option(
        key="training.fp8_recipe",
        meaning="Under precision fp8, how tensors are scaled. `default` is `delayed` on `megatron`, and by "
        "row on `torchtitan`. `mxfp8` needs Blackwell",
        level="candidate",
        values=("default", "delayed", "tensorwise", "blockwise", "mxfp8"),
        opt_in=True,
        ranking=("default", "delayed", "blockwise", "mxfp8"),
    ),
    Option(
        key="training.loss_kernel",
        meaning="How the loss is computed. `fused` keeps the logits in 16 bits, and `chunked` holds only a "
        "part of them at a time. The default search space offers the ChunkedLoss override anyway, which "
        "does the same and changes no numbers",
        level="candidate",
        values=("plain", "fused", "chunked"),
        opt_in=True,
        # `chunked` is legal only where the workload's loss is in chunks, and then all three cost the same.
        ranking=("chunked", "fused", "plain"),
    ),
)
