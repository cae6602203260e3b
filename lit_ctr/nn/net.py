"""A complete model as a plain `nn.Module`, for scoring, explanation, export and compilation."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
import polars as pl
import torch
from torch import Tensor, nn

from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.nn.base_net import BaseNet
from lit_ctr.nn.calibration import CalibrationLayer, TaskSpec
from lit_ctr.nn.constrained_columns import check_constraints_unchanged, resolve_constrained_columns
from lit_ctr.nn.embedding import FieldEmbedding
from lit_ctr.nn.embedding_table import copy_resized_weights
from lit_ctr.nn.ensemble import NetworkEnsemble
from lit_ctr.nn.inputs import Embedded, SequenceShape, Shape
from lit_ctr.nn.item_tables import ItemTableCache
from lit_ctr.nn.monotone import MonotoneLayer, add_effect
from lit_ctr.nn.pooling import TargetAttention
from lit_ctr.nn.towers import NetworkPerLabel
from lit_ctr.schema import Schema

Batch = dict[str, Tensor]
"""The encoded inputs of a model, by name. `Schema` documents their shapes."""

_AUTOCAST_BY_PRECISION = {"32": False, "32-true": False, "bf16": True, "bf16-mixed": True}


class CTRNet(BaseNet):
    """The inference part of a model: `encoder`, then `embedding`, `network` and `calibration`.

    `encoder` converts raw rows to a batch, and the three modules convert the batch to logits. Columns with a
    monotone constraint bypass `embedding` and `network`, through the module `monotone`.
    """

    equal_widths: ClassVar[bool] = False
    """Whether the network needs the same embedding dimension for every field."""
    first_order: ClassVar[bool] = False
    """Whether the network reads `Embedded.first_order`."""
    several_labels: ClassVar[bool] = False
    """Whether the network outputs `Shape.labels` logits. If not, it is built once per label."""

    embedding: FieldEmbedding
    network: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self.calibration = CalibrationLayer()
        self.monotone: MonotoneLayer | None = None
        self._item_tables = ItemTableCache()

    # Building

    def get_monotone_constraints(self) -> dict[str, int]:
        """Return the direction, 1 or -1, of each constrained column."""
        return {}

    def build_embedding(self, schema: Schema, label_count: int) -> FieldEmbedding:
        """Create the embedding layer.

        Args:
            schema: The fields of the encoder.
            label_count: The number of labels.

        Returns:
            The layer that maps a batch to an `Embedded`.
        """
        raise NotImplementedError

    def build_pooling(self, shape: SequenceShape) -> nn.Module:
        """Create the module that pools one behavior sequence into its fields of `Embedded.flat`.

        Args:
            shape: The sizes of the sequence.

        Returns:
            A module that maps an `EmbeddedSequence` to shape (rows, `shape.dim`). On a CPU it is called once
            per bucket of rows of similar length. A `CTRModel` selects it by its option `pooling`.
        """
        return TargetAttention(shape)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network. Every model implements this.

        Args:
            shape: The input specification.

        Returns:
            A module that maps an `Embedded` to float32 logits of shape (rows,), or (rows, labels) if
            `several_labels` is set and `shape.labels` is greater than 1.
        """
        raise NotImplementedError

    def build(self, encoder: Encoder) -> None:
        """Create the weights, or resize them for an extended encoder without changing any score.

        Args:
            encoder: A fitted encoder. If the model is already built, its encoder or an extension of it.

        Raises:
            SettingsError: If the model was built for an incompatible encoder.
        """
        if self.encoder is not None:
            columns = () if self.monotone is None else self.monotone.columns
            built_constraints = {column.name: column.direction for column in columns}
            check_constraints_unchanged(built_constraints, self.get_monotone_constraints())
        if self.encoder is None:
            self.create_modules(encoder)
        elif encoder is not self.encoder and not encoder.feature_spec.extends(self.encoder.feature_spec):
            raise SettingsError(
                f"This {type(self).__name__} was built for the encoder with digest {self.encoder.digest!r}, "
                f"but `encoder` ({encoder.digest!r}) has different columns or a different vocabulary. Pass "
                "`model.encoder` or an extension of it, or create a new model."
            )
        elif TaskSpec.from_encoder(encoder) != self.calibration.task_spec:
            raise SettingsError(
                f"This {type(self).__name__} was built for {self.calibration.task_spec}, but `encoder` has "
                f"{TaskSpec.from_encoder(encoder)}. Keep `label`, `position`, the continuous labels in "
                "`amounts` and the conditional labels in `given` as in the model's first fit, or create a "
                "new model."
            )
        elif encoder.schema != self.encoder.schema:
            embedding, network, monotone = self.embedding, self.network, self.monotone
            self.create_modules(encoder)
            copy_resized_weights(embedding, self.embedding)
            copy_resized_weights(network, self.network)
            if monotone is not None and self.monotone is not None:
                copy_resized_weights(monotone, self.monotone)
        self.encoder = encoder

    def replace_encoder(self, encoder: Encoder | None) -> None:
        """Set `encoder` and allocate weights for its schema, which the caller must then load.

        If `encoder` is None, the embedding layer and the network are removed.
        """
        if encoder is not None and (self.encoder is None or encoder.schema != self.encoder.schema):
            self.create_modules(encoder)
        elif encoder is None and self.encoder is not None:
            del self.embedding, self.network
            self.monotone = None
            self.calibration = CalibrationLayer().to(self.device)
        self.encoder = encoder

    def assign_modules(self, encoder: Encoder) -> None:
        task_spec = TaskSpec.from_encoder(encoder)
        columns = resolve_constrained_columns(self.get_monotone_constraints(), encoder)
        embedding = self.build_embedding(encoder.schema, task_spec.label_count)
        network = (
            NetworkEnsemble(embedding.shape, self._build_member, embedding.ensemble_size)
            if embedding.ensemble_size > 1
            else self._build_member(embedding.shape)
        )
        self.encoder, self.embedding, self.network = encoder, embedding, network
        self.monotone = (
            MonotoneLayer(columns, encoder.schema, self.member_shape, embedding.ensemble_size)
            if columns
            else None
        )
        if task_spec != self.calibration.task_spec:
            self.calibration = CalibrationLayer(task_spec)

    def _build_member(self, shape: Shape) -> nn.Module:
        """Create one network that outputs the logits of all labels."""
        is_single_network = self.several_labels or shape.labels == 1
        return self.build_network(shape) if is_single_network else NetworkPerLabel(shape, self.build_network)

    # Running

    @property
    def device(self) -> torch.device:
        """The device of the model's weights."""
        return self.calibration.scale.device

    @property
    def member_shape(self) -> Shape:
        """The `Shape` that `build_network` received. Without an ensemble, it is that of `embedding`."""
        return (
            self.network.member_shape if isinstance(self.network, NetworkEnsemble) else self.embedding.shape
        )

    def embed(self, batch: Batch) -> Embedded:
        """Apply the embedding layer.

        Args:
            batch: An encoded batch on the model's device.

        Returns:
            The input of `network`.
        """
        self.check_encoding(batch)
        dtype = next(self.embedding.parameters()).dtype  # float64 after a fit in "64-true"
        inputs = self.build_embedding_inputs(batch)
        return self.embedding({**inputs, "dense": inputs["dense"].to(dtype)})

    def build_embedding_inputs(self, batch: Batch) -> Batch:
        """Return `batch` with its histories gathered, and its constrained columns masked."""
        batch = self.gather_histories(batch)
        return batch if self.monotone is None else self.monotone.mask_inputs(batch)

    def gather_histories(self, batch: Batch) -> Batch:
        """Return `batch` with the item table rows that its histories read, unless it has them already."""
        specs = self.embedding.schema.histories
        if not specs or specs[0].is_gathered(batch):
            return batch
        histories = self.require_encoder().preprocessor.item_histories
        return {**batch, **self._item_tables.gather_histories(batch, histories)}

    def compute_training_logits(self, batch: Batch, auxiliary_losses: list[Tensor] | None = None) -> Tensor:
        """Return the logits of `batch` for the loss, under the downsampled training distribution.

        The network's `Embedded.auxiliary_losses` are appended to `auxiliary_losses`, if it is given.
        """
        logits = self.compute_raw_logits(batch, auxiliary_losses)
        return self.calibration.compute_training_logits(logits, batch.get("position"))

    def compute_member_logits(self, batch: Batch, auxiliary_losses: list[Tensor]) -> list[Tensor]:
        """Return the result of `compute_training_logits` for each member of the ensemble."""
        if not isinstance(self.network, NetworkEnsemble):
            return [self.compute_training_logits(batch, auxiliary_losses)]
        embedded, calibration = self.embed(batch), self.calibration
        member_logits = self.network.compute_member_logits(embedded)
        if effects := self._compute_monotone_effects(batch, embedded):
            member_logits = [add_effect(*pair) for pair in zip(member_logits, effects, strict=True)]
        auxiliary_losses += embedded.auxiliary_losses
        return [
            calibration.compute_training_logits(logits + calibration.base_rate, batch.get("position"))
            for logits in member_logits
        ]

    def forward(self, batch: Batch) -> Tensor:
        """Compute calibrated logits.

        Args:
            batch: An encoded batch on the model's device. If it has `position`, the position bias is applied.

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        self.require_encoder()
        return self._compute_calibrated_logits(batch, batch.get("position"))

    def compute_predictions(self, batch: Batch) -> Tensor:
        """Return probabilities and expected continuous labels, all at the reference position."""
        return self.calibration.compute_predictions(self._compute_calibrated_logits(batch, None))

    def compute_expected_labels(self, batch: Batch) -> Tensor:
        """Return the expected labels of a training batch, whose negatives are downsampled."""
        return self.calibration.compute_predictions(self(batch) - self.calibration.correction)

    def compute_raw_logits(self, batch: Batch, auxiliary_losses: list[Tensor] | None = None) -> Tensor:
        """Return the network's output plus each label's base rate, before calibration."""
        embedded = self.embed(batch)
        logits = self.network(embedded) + self.calibration.base_rate
        if effects := self._compute_monotone_effects(batch, embedded):
            logits = add_effect(logits, torch.stack(effects).mean(0))
        if auxiliary_losses is not None:
            auxiliary_losses += embedded.auxiliary_losses
        return logits

    def _compute_monotone_effects(self, batch: Batch, embedded: Embedded) -> list[Tensor]:
        """Return the effect of the constrained columns for each member. Empty without constraints."""
        if self.monotone is None:
            return []
        network = self.network
        members = network.split_inputs(embedded) if isinstance(network, NetworkEnsemble) else [embedded]
        return self.monotone(batch["dense"], [member.flat for member in members])

    def _compute_calibrated_logits(self, batch: Batch, position: Tensor | None) -> Tensor:
        return self.calibration.compute_joint_logits(
            self.calibration(self.compute_raw_logits(batch)), position
        )

    def to_tensors(self, arrays: Mapping[str, np.ndarray | Tensor]) -> Batch:
        """Copy an encoded batch to this model's device."""
        self.check_encoding(arrays)
        return {name: torch.asarray(array, device=self.device, copy=True) for name, array in arrays.items()}

    def predict_logits(self, arrays: Mapping[str, np.ndarray | Tensor], precision: str = "32") -> np.ndarray:
        """Return the calibrated logits of an encoded batch, in evaluation mode. Thread-safe."""
        return self._run_inference(self, arrays, precision).numpy()

    def predict_labels(self, arrays: Mapping[str, np.ndarray], precision: str = "32") -> np.ndarray:
        """Return probabilities and expected continuous labels, in evaluation mode. Thread-safe."""
        return self._run_inference(self.compute_predictions, arrays, precision).float().numpy()

    def _run_inference(
        self, method: Callable[[Batch], Tensor], arrays: Mapping[str, Any], precision: str
    ) -> Tensor:
        if str(precision) not in _AUTOCAST_BY_PRECISION:
            raise SettingsError(f"precision must be '32' or 'bf16-mixed', not {precision!r}.")
        autocast = torch.autocast(
            self.device.type, torch.bfloat16, enabled=_AUTOCAST_BY_PRECISION[str(precision)]
        )
        with self.evaluation_mode(), autocast:
            return method(self.to_tensors(arrays)).cpu()

    def check_encoding(self, batch: object) -> None:
        """Reject a batch from another encoder, whose ids would index the wrong embeddings."""
        encoding = getattr(batch, "encoding", None)
        if encoding is not None and encoding != (expected := self.require_encoder().preprocessor.digest):
            raise SettingsError(
                f"Encoder mismatch: the batch's encoding is {encoding!r}, but the model's is {expected!r}. "
                "Pass the CTRDataModule to the Trainer, or call `data.prepare(model.encoder, fit=False)`."
            )

    # Trained parameters

    def embeddings(self, column: str) -> pl.DataFrame:
        """Return the learned embeddings of an id column. Those of an ensemble are its first member's.

        Args:
            column: The name of the column.

        Returns:
            One row per in-vocabulary value, with the columns `column` and `embedding`.

        Raises:
            SettingsError: If the model has no embeddings for `column`.
        """
        encoder = self.require_encoder()
        field_index, values, ids = encoder.feature_spec.get_embedded_values(
            column, encoder.high_churn_features
        )
        table = self.embedding.get_embedding_weight(field_index)
        vectors = table[:, : table.shape[1] // self.embedding.ensemble_size].cpu().float().numpy()[ids]
        if not vectors.shape[1]:
            raise SettingsError(
                f"{type(self).__name__} has only first-order weights for column {column!r}, and no embedding "
                "vectors. Use a model with embeddings, such as FM or GDCN."
            )
        return pl.DataFrame([values.alias(column), pl.Series("embedding", vectors)])

    @torch.no_grad()
    def position_curve(self) -> pl.DataFrame:
        """Return the learned position bias.

        Returns:
            One row per position, with the column `position` and, for each label, the factor by which that
            position multiplies the output of `predict`.

        Raises:
            SettingsError: If the model was trained without `position`.
        """
        encoder, position_bias = self.require_encoder(), self.calibration.slots
        if position_bias is None:
            raise SettingsError(
                "This model was trained without `position`, so it has no position bias. Set `position` on "
                "the CTRDataModule and fit a new model."
            )
        log_factors = position_bias()[1:].cpu()
        for label, parent in self.calibration.task_spec.parent_pairs:
            log_factors[:, label] += log_factors[:, parent]
        factors = dict(zip(encoder.settings.labels, log_factors.exp().numpy().T, strict=True))
        return pl.DataFrame({"position": encoder.schema.positions, **factors})
