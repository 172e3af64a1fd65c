"""Which run teaches most, with real plans' slopes and planted true times."""

import numpy as np

import autopar
from autopar.measuring.belief import OWN_SPREAD, Belief, log_time_and_slopes


def runs_until_the_winner(prices, slopes, truth, choose):
    ran = [0]
    while truth.argmin() not in ran:
        rest = [index for index in range(len(prices)) if index not in ran]
        belief = Belief.given(prices[rest + ran], slopes[rest + ran], np.ones(len(rest)), truth[ran])
        ran.append(rest[choose(belief)])
    return len(ran)


def test_the_true_winner_has_run_sooner_than_by_going_down_the_list():
    job = {
        "model": {"pretrained_model_name_or_path": "qwen3-30b-a3b"},
        "cluster": {"device": "h100-sxm-80gb", "nodes": 8},
        "training": {"seq_len": 4096, "global_batch_size": 256},
    }
    plans = autopar.search(job, storage="memory", top=8).plans
    prices, slopes = map(np.array, zip(*(log_time_and_slopes(plan.job) for plan in plans), strict=True))
    assert np.allclose(np.exp(prices), [plan.estimate.step_time_s for plan in plans])
    random, counts = np.random.default_rng(0), []
    for _ in range(400):
        truth = prices + slopes @ random.normal(size=slopes.shape[1]) + random.normal(0, OWN_SPREAD, 8)
        choices = (lambda belief: 0, lambda belief: belief.gains().argmax())
        counts.append([runs_until_the_winner(prices, slopes, truth, choose) for choose in choices])
    listed, taught = np.mean(counts, 0)
    assert taught < 0.95 * listed


def test_a_plan_unlike_those_that_ran_comes_first_unless_it_is_unlikely_to_fit():
    # The first plan is priced best, but leans on the same factor as the one that ran.
    prices, slopes = np.array([0.01, 0.03, 0.0]), np.array([[0.2, 0], [0, 0.2], [0.2, 0]])
    for chance, expected in ((1.0, 1), (0.05, 0)):
        belief = Belief.given(prices, slopes, np.array([1.0, chance]), np.zeros(1))
        assert belief.gains().argmax() == expected
