"""Batches and mixed precision for the peers' torch models."""

from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.synthetic import SyntheticDataset
from benchmarks.timing import WARM_UP_STEPS


def generate_batches(dataset: SyntheticDataset, batch_size: int, batch_count: int) -> list[dict[str, Tensor]]:
    ids = {
        name: torch.from_numpy(column).split(batch_size)
        for name, column in dataset.generate_ids(batch_size * batch_count).items()
    }
    return [
        {name: column_batches[step] for name, column_batches in ids.items()} for step in range(batch_count)
    ]


def generate_training_batches(
    dataset: SyntheticDataset, batch_size: int, step_count: int
) -> list[dict[str, Tensor]]:
    return generate_batches(dataset, batch_size, WARM_UP_STEPS + step_count)


def enable_bf16_autocast(model: nn.Module, device: str = "cpu") -> None:
    """Wrap `model.forward` in autocast, as Lightning's `bf16-mixed` does. The loss stays in float32."""
    forward = model.forward

    def run_autocast_forward(*inputs: Any) -> Any:
        with torch.autocast(device, torch.bfloat16):
            output = forward(*inputs)
        return {"y_pred": output["y_pred"].float()} if isinstance(output, dict) else output.float()

    model.forward = run_autocast_forward
