import copy

import pytest

from lit_ctr import LR, CTRDataModule, compare
from lit_ctr.data import synthetic_clicks
from lit_ctr.errors import DataError
from tests.helpers import train_model

EVENTS = synthetic_clicks(3000, items=20, days=range(3)).frame.drop("request_id")
FIRST, SECOND, TEST = EVENTS[:1000], EVENTS[1000:2000], EVENTS[2000:]


def train_on_rows(rows, initial_model=None, **options):
    return train_model(copy.deepcopy(initial_model) or LR(), CTRDataModule(rows, label="click", **options))


def copy_and_observe(model, *batches):
    model = copy.deepcopy(model)
    for batch in batches:
        model.observe(batch)
    return model


def compare_models(old, new, test=TEST, **options):
    return compare([old, new], CTRDataModule(test=test, **options)).select("test_auc", "gain")


@pytest.mark.slow
def test_observed_rows_do_not_change_the_gain():
    live = train_on_rows(FIRST, time="time")
    updated, observed_test, retrained = (
        copy_and_observe(live, SECOND),
        copy_and_observe(live, SECOND, TEST),
        train_on_rows(SECOND, live),
    )
    assert compare_models(observed_test, updated)["gain"][1] == 0
    assert compare_models(observed_test, retrained).equals(compare_models(updated, retrained))

    independent = train_on_rows(EVENTS[:2000], time="time")
    with pytest.raises(DataError, match=r"LR 1 has already observed the evaluation rows.*--data\.train"):
        compare_models(observed_test, independent)
    replayed = compare_models(observed_test, independent, train=SECOND)
    assert replayed["gain"][1] == pytest.approx(
        compare_models(updated, independent, train=SECOND)["gain"][1], abs=1e-4
    )


@pytest.mark.slow
@pytest.mark.parametrize("time", ["time", False])
def test_training_rows_of_the_new_model_are_excluded(time):
    old = train_on_rows(EVENTS[:2000], time=time)
    new = train_on_rows(EVENTS[:2300], time=time, val_fraction=0)
    expected = compare_models(old, new, TEST[300:], **{"train": TEST[:300]} if time else {})
    assert compare_models(old, new)["test_auc"][0] == pytest.approx(expected["test_auc"][0], abs=1e-3)
    assert compare_models(old, new)["gain"][1] == pytest.approx(expected["gain"][1], abs=2e-3)


@pytest.mark.slow
def test_rows_that_all_temporal_models_trained_on_raise():
    with pytest.raises(DataError, match="trained on 100%"):
        compare_models(train_on_rows(FIRST, time="time"), train_on_rows(EVENTS, time="time"), FIRST)


@pytest.mark.slow
def test_random_duplicates_of_training_rows_are_not_excluded():
    low_cardinality = EVENTS.select("user_id", "scenario", "click")
    old, new = train_on_rows(low_cardinality[:1000]), train_on_rows(low_cardinality[:2000])
    self_comparison = compare_models(old, old, low_cardinality[2000:])
    assert compare_models(old, new, low_cardinality[2000:])["test_auc"][0] == self_comparison["test_auc"][0]
