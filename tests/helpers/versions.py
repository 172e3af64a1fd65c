"""Where the supported releases of other libraries differ in what a test may expect."""

from transformers.models.falcon import modeling_falcon

# In Transformers 5.17, Falcon still has attention code of its own, which neither tp nor cp can split.
FALCON_HAS_OWN_ATTENTION = not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS")
