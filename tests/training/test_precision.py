import pytest
import torch

from lit_ctr.training.fit import select_fastest_precision


@pytest.mark.parametrize(
    ("accelerator", "gpu_bf16_support", "cpu_has_bf16", "expected"),
    [
        ("auto", None, False, "32-true"),
        ("auto", None, True, "bf16-mixed"),
        ("auto", "native", False, "bf16-mixed"),
        ("auto", "emulated", True, "32-true"),
        ("cpu", "native", False, "32-true"),
        ("mps", None, True, "32-true"),
    ],
)
def test_bf16_is_selected_only_with_native_device_support(
    monkeypatch, accelerator, gpu_bf16_support, cpu_has_bf16, expected
):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_bf16_support is not None)
    monkeypatch.setattr(
        torch.cuda,
        "is_bf16_supported",
        lambda including_emulation=True: including_emulation or gpu_bf16_support == "native",
    )
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: cpu_has_bf16)
    assert select_fastest_precision(accelerator) == expected
