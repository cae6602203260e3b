"""The two towers of a retriever, whose output vectors score an item by their inner product."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lit_ctr.encoder import Encoder
from lit_ctr.errors import SettingsError
from lit_ctr.nn.base_net import BaseNet
from lit_ctr.nn.embedding import FieldEmbedding
from lit_ctr.nn.embedding_table import FusedEmbeddingTable, copy_resized_weights
from lit_ctr.nn.layers import Dropout, disable_autocast
from lit_ctr.nn.sampled_softmax import MASKED_LOGIT
from lit_ctr.nn.transformer import AGE_KNOT_COUNT, FEED_FORWARD_RATIO, AgeEmbedding
from lit_ctr.schema import Schema
from lit_ctr.scoring.catalog_index import ITEM_BATCH_SIZE

EMBEDDING_STD = 0.05
MAX_LOG_GAP = 18.0
"""log(1 + seconds) of two years, from which longer gaps have the same embedding."""
_NORM_EPSILON = 1e-4


class ItemTower(nn.Module):
    """Embeds items as unit vectors: normalize(id embedding + MLP(attribute embeddings)).

    Args:
        schema: The item's id, then its attributes.
        dim: The dimension of the vectors and of each field's embedding.
        initialize: Whether to initialize the embeddings.
    """

    def __init__(self, schema: Schema, dim: int, initialize: bool = True) -> None:
        super().__init__()
        self.dim = dim
        self.embedding = FieldEmbedding(schema, dim, init=EMBEDDING_STD if initialize else None, sparse=True)
        attribute_dim = (len(schema.fields) - 1) * dim
        self.attributes = _create_feed_forward(attribute_dim, dim) if attribute_dim else None

    def forward(self, ids: Tensor, dense: Tensor) -> Tensor:
        """Map `ids` (items, id columns) and `dense` (items, dense columns) to shape (items, dim)."""
        embeddings = _embed_fields(self.embedding, ids, dense)
        if self.attributes is not None:
            embeddings = embeddings[:, : self.dim] + self.attributes(embeddings[:, self.dim :])
        with disable_autocast(embeddings):
            return F.normalize(embeddings, dim=1, eps=_NORM_EPSILON)


class QueryTower(nn.Module):
    """Embeds a history and a context as the query for the next item.

        x_i   = Dropout(√dim item_i + AgeEmbedding(gap_i))
        h     = network(x)
        query = normalize(h + MLP(h ‖ context embeddings)) / temperature

    Args:
        schema: The user's attributes and the context. Without fields, there is no MLP.
        network: The result of `RetrievalNet.build_network`.
        dim: The dimension of the item vectors.
        temperature: The softmax temperature.
        dropout: The dropout probability of the tokens.
        initialize: Whether to initialize the embeddings.
    """

    def __init__(
        self,
        schema: Schema,
        network: nn.Module,
        dim: int,
        temperature: float,
        dropout: float,
        initialize: bool = True,
    ) -> None:
        super().__init__()
        self.dim, self.temperature = dim, temperature
        self.gaps, self.dropout, self.network = AgeEmbedding(dim), Dropout(dropout), network
        self.embedding = self.context = None
        if schema.fields:
            self.embedding = FieldEmbedding(
                schema, dim, init=EMBEDDING_STD if initialize else None, sparse=True
            )
            self.context = _create_feed_forward((1 + len(schema.fields)) * dim, dim)

    def forward(
        self,
        history: Tensor,
        gaps: Tensor,
        segments: Tensor,
        ids: Tensor,
        dense: Tensor,
        last_only: bool = True,
    ) -> Tensor:
        """Compute query vectors.

        Args:
            history: Shape (rows, length, dim): the item vector of each step, oldest first. The step before a
                user's first event is zero.
            gaps: Shape (rows, length): log(1 + seconds until the next step), or a negative value if unknown.
            segments: Shape (rows, length). A step reads only the earlier steps that have the same value.
            ids: Shape (queries, id columns).
            dense: Shape (queries, dense columns).
            last_only: Whether there is one query per row, after its last step, instead of one per step.

        Returns:
            Shape (queries, dim).
        """
        gap_embeddings = self.gaps(gaps * ((AGE_KNOT_COUNT - 1) / MAX_LOG_GAP)) * (gaps >= 0)[..., None]
        tokens = self.dropout(history * self.dim**0.5 + gap_embeddings)
        state = self.network(tokens, segments, last_only).flatten(0, 1).to(history.dtype)
        if self.embedding is not None and self.context is not None:
            context = _embed_fields(self.embedding, ids, dense)
            state = state + self.context(torch.cat([state, context], dim=1))
        with disable_autocast(state):
            return F.normalize(state, dim=1, eps=_NORM_EPSILON) / self.temperature


class RetrievalNet(BaseNet):
    """The inference part of a retriever: `encoder`, `item_tower` and `query_tower`."""

    data_module_name = "RetrievalDataModule"

    item_tower: ItemTower
    query_tower: QueryTower

    def build_network(self, dim: int) -> nn.Module:
        """Create the sequence encoder. Every retriever implements this.

        Args:
            dim: The dimension of a token and of the output.

        Returns:
            A module that maps `tokens` (rows, length, dim), `segments` (rows, length) and the flag
            `last_only` to shape (rows, length, dim), or (rows, 1, dim) with `last_only`. A step's output may
            depend only on itself and on the earlier steps of its segment: see `compute_recency_bias`.
        """
        raise NotImplementedError

    def build(self, encoder: Encoder) -> None:
        """Create the weights, or resize them for an extended encoder without changing any score.

        Args:
            encoder: The result of `RetrievalDataModule.prepare`.

        Raises:
            SettingsError: If the model was built for an incompatible encoder.
        """
        encoder.require_retrieval_view()
        if self.encoder is None:
            self.create_modules(encoder)
        elif not encoder.feature_spec.extends(self.encoder.feature_spec):
            raise SettingsError(
                f"This {type(self).__name__} was built for other columns or another vocabulary than those of "
                "`encoder`. Pass `model.encoder` or an extension of it, or create a new model."
            )
        elif encoder.schema != self.encoder.schema:
            item_tower, query_tower = self.item_tower, self.query_tower
            self.create_modules(encoder)
            copy_resized_weights(item_tower, self.item_tower)
            copy_resized_weights(query_tower, self.query_tower)
        self.encoder = encoder

    def replace_encoder(self, encoder: Encoder | None) -> None:
        if encoder is not None and (self.encoder is None or encoder.schema != self.encoder.schema):
            self.create_modules(encoder)
        elif encoder is None and self.encoder is not None:
            del self.item_tower, self.query_tower
        self.encoder = encoder

    @property
    def device(self) -> torch.device:
        return self.query_tower.gaps.weight.device if self.encoder else torch.device("cpu")

    def get_tables(self) -> dict[str, FusedEmbeddingTable]:
        return {
            f"{name}.weight": module
            for name, module in self.named_modules()
            if isinstance(module, FusedEmbeddingTable)
        }

    def embed_items(self, arrays: Mapping[str, np.ndarray]) -> Tensor:
        """Return the vectors, of shape (items, dim), for a result of `encode_items`."""
        batches = (self._to_tensor(arrays[name]).split(ITEM_BATCH_SIZE) for name in ("ids", "dense"))
        return torch.cat(list(map(self.item_tower, *batches, strict=True)))

    def compute_item_vectors(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Return the result of `embed_items` in evaluation mode, as float32. Thread-safe."""
        with self.evaluation_mode():
            return self.embed_items(arrays).float().cpu().numpy()

    def compute_query_vectors(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Run `query_tower` in evaluation mode on its arguments by name, and return float32. Thread-safe."""
        with self.evaluation_mode():
            tensors = {name: self._to_tensor(array) for name, array in arrays.items()}
            return self.query_tower(**tensors).float().cpu().numpy()

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        dtype = self.query_tower.gaps.weight.dtype if array.dtype.kind == "f" else None
        return torch.asarray(array, dtype=dtype, device=self.device, copy=True)


def compute_recency_bias(segments: Tensor, slopes: Tensor, last_only: bool = False) -> Tensor:
    """Return causal attention logits that decrease with distance: -slope × log(1 + steps to the key).

    They depend only on relative positions, so a step has the same output wherever its segment is in a row.

    Args:
        segments: Shape (rows, length).
        slopes: Shape (heads,).
        last_only: Whether the last step is the only query.

    Returns:
        Shape (rows, heads, queries, length), with `MASKED_LOGIT` for a later step or another segment.
    """
    query_steps = slice(-1, None) if last_only else slice(None)
    positions = torch.arange(segments.shape[1], device=segments.device)
    distances = (positions[query_steps, None] - positions).to(slopes.dtype)
    bias = torch.where(distances >= 0, -slopes[:, None, None] * distances.abs().log1p(), MASKED_LOGIT)
    return bias + (segments[:, query_steps, None] != segments[:, None]).to(bias.dtype)[:, None] * MASKED_LOGIT


def gather_history(item_vectors: Tensor, items: Tensor) -> Tensor:
    """Return `item_vectors` at the indices `items`, of shape (rows, length), with zeros at a negative one."""
    return F.embedding(items.clamp(min=0), item_vectors) * (items >= 0)[..., None]


def _create_feed_forward(input_dim: int, dim: int) -> nn.Module:
    hidden_dim = FEED_FORWARD_RATIO * dim
    return nn.Sequential(nn.Linear(input_dim, hidden_dim), nn.ReLU(), nn.Linear(hidden_dim, dim, bias=False))


def _embed_fields(embedding: FieldEmbedding, ids: Tensor, dense: Tensor) -> Tensor:
    return embedding({"ids": ids, "dense": dense, "scenario": ids.new_zeros(ids.shape[0])}).flat
