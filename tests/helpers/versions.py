"""Where the supported releases of other libraries differ in what a test may expect."""

import pytest
from transformers import CONFIG_MAPPING
from transformers.models.falcon import modeling_falcon

# In Transformers 5.17, Falcon still has attention code of its own, which neither tp nor cp can split.
FALCON_HAS_OWN_ATTENTION = not hasattr(modeling_falcon, "ALL_ATTENTION_FUNCTIONS")


def needs_model_type(name):
    return pytest.mark.skipif(name not in CONFIG_MAPPING, reason=f"this Transformers has no {name}")
