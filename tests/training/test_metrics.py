import math
import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import log_loss, roc_auc_score

from lit_ctr.columns import EncoderSettings
from lit_ctr.errors import DataError, TrainingError
from lit_ctr.metrics import functional
from lit_ctr.training.metrics import (
    AUC,
    GroupAUC,
    LogLoss,
    NormalizedEntropy,
    PredictedOverObserved,
    Predictions,
    summarize_labels,
)


def summarize_predictions(predictions, scenarios=()):
    return summarize_labels(predictions, EncoderSettings(), scenarios)


def compute_metric(metric, *columns, batch_size=1000):
    for batch in zip(*(torch.as_tensor(column).split(batch_size) for column in columns), strict=True):
        metric.update(*batch)
    return metric.compute().item()


def to_logits(probabilities):
    return torch.tensor(probabilities).logit()


def make_random_predictions(seed, row_count=300, weighted=True, dtype=np.float32):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=row_count).round(1).astype(dtype)  # Many ties, and both 0.0 and -0.0.
    return Predictions(
        logits=logits,
        label=(rng.random(row_count) < functional.sigmoid(logits)).astype(np.float32),
        weight=rng.uniform(0.1, 3, row_count).astype(np.float32) if weighted else None,
        group=2**62 + rng.integers(30, size=row_count),
        scenario=rng.integers(3, size=row_count),
    )


def compute_sklearn_metrics(predictions):
    weight = (
        np.ones(len(predictions.label)) if predictions.weight is None else predictions.weight.astype(float)
    )
    label, probability = predictions.label.astype(int), 1 / (1 + np.exp(-predictions.logits.astype(float)))
    loss = log_loss(label, probability, sample_weight=weight)
    constant = np.full(len(label), np.average(label, weights=weight))
    groups = [
        mask for name in set(predictions.group) if len(set(label[mask := predictions.group == name])) == 2
    ]
    aucs = [roc_auc_score(label[mask], probability[mask], sample_weight=weight[mask]) for mask in groups]
    return {
        "auc": roc_auc_score(label, probability, sample_weight=weight),
        "logloss": loss,
        "normalized_entropy": loss / log_loss(label, constant, sample_weight=weight),
        "predicted_over_observed": (probability @ weight) / (label @ weight),
        "gauc": np.average(aucs, weights=[weight[mask].sum() for mask in groups]),
    }


@pytest.mark.slow
@settings(max_examples=8, deadline=None)
@given(st.integers(0, 10**6), st.booleans(), st.sampled_from([np.float32, np.float64]))
def test_every_metric_matches_scikit_learn_overall_and_per_scenario(seed, weighted, dtype):
    predictions = make_random_predictions(seed, weighted=weighted, dtype=dtype)
    expected = compute_sklearn_metrics(predictions)
    for index, name in enumerate(["(unseen)", "feed", "search"]):
        scenario_metrics = compute_sklearn_metrics(predictions.take(predictions.scenario == index))
        expected |= {f"{metric}/{name}": value for metric, value in scenario_metrics.items()}
    summary = summarize_predictions(predictions, ["feed", "search", "absent"])
    del summary["gauc_skipped"]
    for name in ("", "/(unseen)", "/feed", "/search"):  # tests/metrics checks the NDCG and MRR values.
        assert 0 < summary.pop(f"ndcg{name}") <= 1
        assert 0 < summary.pop(f"mrr{name}") <= 1
    assert summary == pytest.approx(expected, abs=1e-10)


@pytest.mark.parametrize("batch_size", [1, 7, 1000])
def test_metric_classes_are_exact_at_any_batch_size(batch_size):
    predictions = make_random_predictions(0)
    expected = compute_sklearn_metrics(predictions)
    classes = (AUC, LogLoss, NormalizedEntropy, PredictedOverObserved)
    actual = [compute_metric(metric(), *predictions[:3], batch_size=batch_size) for metric in classes]
    actual.append(
        compute_metric(
            GroupAUC(), *predictions[:2], predictions.group, predictions.weight, batch_size=batch_size
        )
    )
    assert actual == pytest.approx(list(expected.values()), abs=1e-10)


@pytest.mark.parametrize("batch_size", [1, 2, 3, 4])
def test_auc_matches_known_value(batch_size):
    assert compute_metric(AUC(), to_logits([0.1, 0.9, 0.8, 0.4]), [0, 1, 0, 1], batch_size=batch_size) == 0.75


def test_auc_ranks_logits_without_saturation():
    assert compute_metric(AUC(), [0.1, 0.9, -2.0, 3.0], [0, 1, 0, 1], batch_size=2) == 1
    assert compute_metric(AUC(), [18.0, 19.0, 20.0, 21.0], [0, 0, 1, 1]) == 1
    assert compute_metric(LogLoss(), [1000.0], [0]) == 1000


def test_single_class_has_finite_log_loss_and_nan_auc():
    assert compute_metric(LogLoss(), to_logits([0.5, 0.5]), [0, 0]) == pytest.approx(0.6931, abs=1e-4)
    with pytest.warns(UserWarning, match="one class"):
        assert math.isnan(compute_metric(AUC(), to_logits([0.5, 0.5]), [0, 0]))


def test_group_auc_weights_by_impressions_and_reports_skipped_groups():
    logits, label = to_logits([0.1, 0.9, 0.9, 0.1, 0.2, 0.3, 0.3]), np.array([0, 1, 0, 1, 1, 0, 0])
    group = 2**53 + np.array([0, 0, 1, 1, 1, 2, 2])
    metric = GroupAUC()
    assert compute_metric(metric, logits, label, group) == pytest.approx(0.4)
    assert metric.skipped == 1
    assert summarize_predictions(Predictions(logits.numpy(), label, group=group))["gauc_skipped"] == 1


def test_row_weight_equals_duplicated_rows():
    predictions = make_random_predictions(1, weighted=False)
    repeat_counts = np.random.default_rng(0).integers(3, size=len(predictions.label))
    weighted = summarize_predictions(
        predictions._replace(weight=repeat_counts.astype(np.float32)), ["a", "b"]
    )
    repeated = summarize_predictions(
        predictions.take(np.repeat(np.arange(len(repeat_counts)), repeat_counts)), ["a", "b"]
    )
    assert weighted == pytest.approx(repeated, abs=1e-12)


def test_many_single_class_scenarios_warn_once():
    predictions = make_random_predictions(0, row_count=2000)._replace(scenario=np.arange(2000) // 2 + 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summary = summarize_predictions(predictions, [f"s{index}" for index in range(1000)])
    assert [str(warning.message).endswith("more.") for warning in caught] == [True]
    undefined = [math.isnan(summary[f"auc/s{index}"]) for index in range(1000)]
    assert undefined == list(predictions.label[::2] == predictions.label[1::2])


def test_sums_do_not_depend_on_the_block_size(monkeypatch):
    expected = summarize_predictions(make_random_predictions(2), ["a", "b"])
    monkeypatch.setattr(functional, "BLOCK_ROWS", 7)
    assert summarize_predictions(make_random_predictions(2), ["a", "b"]) == pytest.approx(expected, abs=1e-12)


def test_casting_parent_module_preserves_metric_precision():
    metric = torch.nn.ModuleList([LogLoss()]).to(torch.bfloat16)[0]
    assert compute_metric(metric, torch.zeros(999), torch.ones(999), batch_size=10) == pytest.approx(
        math.log(2)
    )


def test_invalid_scores_and_labels_raise():
    with pytest.raises(TrainingError, match="1 of 2 scores are NaN"):
        compute_metric(AUC(), [0.0, math.nan], [0, 1])
    with pytest.raises(DataError, match="one is 2"):
        compute_metric(AUC(), [0.0, 1.0], [0, 2])
    with pytest.raises(DataError, match="2 logits but 3"):
        compute_metric(AUC(), [0.0, 1.0], [0, 1, 1])


def test_reset_clears_metric_state():
    metric = LogLoss()
    compute_metric(metric, [5.0], [0])
    metric.reset()
    assert compute_metric(metric, torch.zeros(1, dtype=torch.bfloat16), [1]) == pytest.approx(math.log(2))


def check_gather_on_rank(rank, store):
    torch.distributed.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    predictions, metric = make_random_predictions(0), GroupAUC()
    for local_slice in (
        (slice(None), None)[rank],
        (slice(7), slice(7, None))[rank],
    ):  # Rank 1 is empty at first.
        metric.reset()
        if local_slice is not None:
            rows = predictions.take(local_slice)
            metric.update(*map(torch.tensor, (rows.logits, rows.label, rows.group, rows.weight)))
        assert metric.compute().item() == functional.compute_group_auc(predictions)[0]
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_ranks_gather_each_row_once_even_with_empty_rank(tmp_path):
    torch.multiprocessing.spawn(check_gather_on_rank, (tmp_path / "store",), nprocs=2)
