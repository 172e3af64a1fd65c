import re

import pytest

from autopar.config.foreign_keys import _ADVICE
from autopar.config.job import Job
from autopar.config.validation import _all_keys
from autopar.errors import InputError
from tests.helpers import job


@pytest.mark.parametrize(
    ("sections", "advice"),
    [
        ({"training": {"gradient_accumulation_steps": 4}}, "training.global_batch_size"),
        ({"training": {"num_train_epochs": 3}}, "calls it training.epochs"),
        ({"model": {"load_in_4bit": True}}, "frozen_weights: nf4"),
        ({"learning_rate": 1e-4}, "calls it optimizer.lr"),
    ],
)
def test_another_trainer_s_key_is_answered_with_ours(sections, advice):
    with pytest.raises(InputError, match=f"unknown key .*{advice}"):
        job(**sections)


def test_the_advice_names_only_keys_that_a_job_has():
    named = {key for advice in _ADVICE.values() for key in re.findall(r"\w+(?:\.\w+)+", advice)}
    assert len(named) > 20 and named <= set(_all_keys(Job))
