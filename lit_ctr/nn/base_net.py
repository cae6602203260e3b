"""What every complete network has, whether it ranks or retrieves: an encoder, and weights that match it."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

import torch
from torch import nn

from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.nn.embedding_table import FusedEmbeddingTable

# The state of `evaluation_mode` is stored outside the models, so that they can be copied and pickled.
_mode_lock = threading.Lock()
_evaluation_counts: Counter[nn.Module] = Counter()
_modules_in_training_mode: dict[nn.Module, list[nn.Module]] = {}


class BaseNet(nn.Module):
    """A module whose weights are created from the schema of its `encoder`."""

    data_module_name: ClassVar[str] = "CTRDataModule"
    """The DataModule that fits the encoder, for error messages."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder: Encoder | None = None

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        raise NotImplementedError

    def build(self, encoder: Encoder) -> None:
        """Create the weights, or resize them for an extension of the current encoder."""
        raise NotImplementedError

    def replace_encoder(self, encoder: Encoder | None) -> None:
        """Set `encoder` and allocate weights for its schema, or remove the weights if it is None."""
        raise NotImplementedError

    def assign_modules(self, encoder: Encoder) -> None:
        """Set `encoder`, and replace the submodules with new ones for its schema."""
        raise NotImplementedError

    def get_tables(self) -> dict[str, FusedEmbeddingTable]:
        """Return the fused embedding tables by the state-dict key of their weight."""
        raise NotImplementedError

    def create_modules(self, encoder: Encoder) -> None:
        """Create new weights for `encoder`, preserving the device, `requires_grad` and the training modes."""
        frozen_names = {name for name, weight in self.named_parameters() if not weight.requires_grad}
        training_modes = {name: module.training for name, module in self.named_modules()}
        device = self.device
        self.assign_modules(encoder)
        self.to(device)
        for name, module in self.named_modules():
            module.training = training_modes.get(name, self.training)
        for name, weight in self.named_parameters():
            if name in frozen_names:
                weight.requires_grad_(False)

    def require_encoder(self) -> Encoder:
        """Return `encoder`, or raise `SettingsError` if the model is not built."""
        if self.encoder is None:
            raise SettingsError(
                f"This {type(self).__name__} has no weights yet. Fit it on a {self.data_module_name}, "
                "or load one with `from_pretrained`."
            )
        return self.encoder

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """Disable dropout and gradients in the block. The last thread to exit restores the mode."""
        with _mode_lock:
            _evaluation_counts[self] += 1
            if self.training:
                _modules_in_training_mode[self] = [module for module in self.modules() if module.training]
                self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            with _mode_lock:
                _evaluation_counts[self] -= 1
                if not _evaluation_counts[self]:
                    del _evaluation_counts[self]
                    for module in _modules_in_training_mode.pop(self, ()):
                        module.training = True
