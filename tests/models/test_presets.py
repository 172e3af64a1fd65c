"""A preset trains and generates as its published config does."""

import pytest

from autopar.models.build import build_model
from autopar.models.configs import load_config
from autopar.models.source import presets
from tests.helpers import SHARED, job, needs_shared

UNPUBLISHED = ("gpt3-175b", "tiny-llama")
# These say how the weights are stored, or no code of Transformers for that family reads them.
WITHOUT_EFFECT = {
    "gemma2": {"hidden_act", "sliding_window_size"},
    "qwen3_moe": {"max_window_layers"},
    "qwen3_next": {"use_sliding_window"},
    "gpt_oss": {"experts_per_token", "initial_context_length"},
    "deepseek_v3": {"ep_size", "moe_layer_freq", "scoring_func", "topk_method"},
}


def fields_of(source):
    fields = load_config(job(source).model).to_dict()
    fields["rope_parameters"].pop("type", None)  # The older name of rope_type.
    if fields["model_type"] == "gpt_oss":
        # Transformers 5.17 has this value in its code, not its config.
        fields.setdefault("swiglu_limit", 7.0)
    ignored = {"architectures", "dtype", *WITHOUT_EFFECT.get(fields["model_type"], ())}
    return {key: value for key, value in fields.items() if key not in ignored}


@needs_shared
@pytest.mark.parametrize("name", [name for name in presets() if name not in UNPUBLISHED])
def test_a_preset_equals_its_published_config(name):
    assert fields_of(name) == fields_of(SHARED / "models" / name)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("mistral-7b", "rms_norm_eps", 1e-5),
        ("mixtral-8x7b", "router_aux_loss_coef", 0.02),
        ("gpt-oss-20b", "router_aux_loss_coef", 0.9),
        ("gpt-oss-20b", "eos_token_id", 200002),
        ("llama-3.1-70b", "eos_token_id", 128001),
        ("llama-3.2-1b", "eos_token_id", [128001, 128008, 128009]),
        ("qwen3-30b-a3b", "eos_token_id", 151645),
    ],
)
def test_a_preset_has_the_published_value_and_not_the_default_of_its_class(name, key, value):
    assert fields_of(name)[key] == value


def test_deepseek_has_its_yarn():
    expected = {
        "rope_type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale_all_dim": 1,
    }
    assert expected.items() <= fields_of("deepseek-v3")["rope_parameters"].items()


def test_a_preset_may_be_given_a_vocabulary_without_its_special_tokens():
    small = {"vocab_size": 64, "num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 16}
    assert build_model(job("gpt-oss-20b", model={"config_overrides": small})).config.pad_token_id is None
