"""Small jobs with overrides."""

from autopar.config.loading import with_values
from tests.helpers.ranks import cpu_job

TWO_LAYERS = {"llama": {"num_hidden_layers": 2}, "gpt2": {"n_layer": 2}, "mixtral": {"num_hidden_layers": 2}}


def overridden(family, *entries, config=None, **settings):
    job = cpu_job(family, config=TWO_LAYERS.get(family, {}) | (config or {}), **settings)
    return with_values(job, {"plan_overrides": list(entries)})


def scheme(number_format, **more):
    """The `training` keys that define the scheme `narrow`."""
    formats = {"weight_format": number_format, "act_format": number_format, "is_fake_quantize": True}
    return {"low_precision": {"dtype_schemes": {"narrow": formats | more}}}
