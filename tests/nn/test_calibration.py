import pytest
import torch

from lit_ctr.nn.calibration import CalibrationLayer


def fit_calibration(logits, label, bias_only=False, **extra_outputs):
    calibration = CalibrationLayer()
    calibration.fit({"raw_logits": logits, "label": label, **extra_outputs}, bias_only)
    return calibration


def test_set_negative_rate_preserves_calibrated_logits():
    calibration = CalibrationLayer()
    calibration.set_negative_rate(0.1)
    initial_logits = calibration(calibration.base_rate)
    calibration.set_negative_rate(0.5)
    assert calibration(calibration.base_rate) == pytest.approx(initial_logits)


@pytest.mark.parametrize(("scale", "shift"), [(0.5, -1.0), (2.0, 3.0)])
def test_fit_on_large_sample_recovers_scale_and_shift(scale, shift):
    logits = torch.randn(100_000)
    calibration = fit_calibration(logits, (scale * logits + shift).sigmoid().bernoulli())
    assert (calibration.scale.item(), calibration.shift.item()) == pytest.approx((scale, shift), abs=0.07)


@pytest.mark.slow
def test_fit_on_small_sample_keeps_calibrated_logits_calibrated():
    test_logits = torch.randn(5000) - 1
    errors = []
    for logits in torch.randn(40, 60) - 1:
        calibration = fit_calibration(logits, logits.sigmoid().bernoulli())
        errors.append(calibration(test_logits).sigmoid().mean() / test_logits.sigmoid().mean() - 1)
    assert torch.stack(errors).abs().median() < 0.05  # The error of the sample's click rate is 0.12.


@pytest.mark.parametrize(("click_count", "expected_rate"), [(2060, 0.2), (3000, 0.3)])
def test_bias_only_fit_applies_only_significant_changes(click_count, expected_rate):
    logits = torch.full((10_000,), 0.2).logit()
    calibration = fit_calibration(logits, (torch.arange(10_000) < click_count).float(), bias_only=True)
    assert calibration.scale == 1
    assert calibration(logits[0]).sigmoid().item() == pytest.approx(expected_rate, abs=0.005)


def test_integer_weights_equal_repeated_rows():
    logits, label = torch.tensor([[-1.0, -1, 1, 1], [0, 1, 0, 1]])
    counts = torch.tensor([900, 20, 300, 80])
    weighted = fit_calibration(logits, label, weight=counts)
    repeated = fit_calibration(logits.repeat_interleave(counts), label.repeat_interleave(counts))
    assert weighted.shift < -2
    torch.testing.assert_close(weighted.state_dict(), repeated.state_dict())


def test_fit_on_inverted_logits_keeps_scale_positive_and_matches_click_rate():
    logits = torch.linspace(-3, 3, 2000)
    calibration = fit_calibration(logits, (logits < -1.8).float())
    assert calibration.scale > 0
    assert calibration(logits).sigmoid().mean().item() == pytest.approx(0.2, abs=0.005)
