"""In-memory copies of a model's state."""

import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor, nn

from lit_ctr.encoder import Encoder

if TYPE_CHECKING:
    from lit_ctr.training.base_model import BaseModel

type Weights = dict[str, Tensor]


def copy_weights(model: nn.Module) -> Weights:
    """Return a CPU copy of the model's state dict."""
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


@dataclass
class ModelSnapshot:
    """The encoder, weights and metadata of a model. `encoder` is None for a model that is not built yet."""

    encoder: Encoder | None
    weights: Weights
    record: dict[str, Any]

    @classmethod
    def from_model(cls, model: BaseModel) -> Self:
        return cls(model.encoder, copy_weights(model), copy.deepcopy(model.record))

    def restore_model(self, model: BaseModel) -> None:
        model.replace_encoder(self.encoder)
        model.load_state_dict(self.weights)
        model.restore_record(self.record)
