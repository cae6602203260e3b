"""SATrans as published: per-sample MetaNet weights, one embedding table per field, and dense Adam."""

import torch
from torch import Tensor, nn

from benchmarks.architectures import ARCHITECTURES
from benchmarks.peers.common import enable_bf16_autocast, generate_training_batches
from benchmarks.synthetic import LABEL, SCENARIO_COLUMN, SyntheticDataset
from benchmarks.timing import ThroughputTimer


class ScenarioAttentionLayer(nn.Module):
    def __init__(self, embedding_dim: int, head_count: int, dropout: float) -> None:
        super().__init__()
        self.head_count = head_count
        self.query, self.key, self.value, self.output = (
            nn.Linear(embedding_dim, embedding_dim, bias=False) for _ in range(4)
        )
        self.query_norm, self.key_norm, self.norm = (nn.LayerNorm(embedding_dim) for _ in range(3))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, up_weight: Tensor, down_weight: Tensor) -> Tensor:
        def apply_metanet(projection: Tensor, norm: nn.Module) -> Tensor:
            return norm(projection + self.dropout((projection @ up_weight).relu() @ down_weight))

        query, key, value = (
            projection.unflatten(2, (self.head_count, -1)).transpose(1, 2)
            for projection in (
                apply_metanet(self.query(x), self.query_norm),
                apply_metanet(self.key(x), self.key_norm),
                self.value(x),
            )
        )
        attention = self.dropout((query @ key.mT / query.shape[-1] ** 0.5).softmax(-1))
        return self.norm(x + self.dropout(self.output((attention @ value).transpose(1, 2).flatten(2))))


class SATrans(nn.Module):
    def __init__(self, dataset: SyntheticDataset) -> None:
        super().__init__()
        options = ARCHITECTURES["SATrans"]
        self.embedding_dim = embedding_dim = options["embedding_dim"]
        self.meta_hidden = options["meta_hidden"]
        self.tables = nn.ModuleDict(
            {name: nn.Embedding(size, embedding_dim) for name, size in dataset.column_sizes.items()}
        )
        self.scenarios = nn.Embedding(dataset.column_sizes[SCENARIO_COLUMN], options["scenario_dim"])
        self.generator = nn.Linear(options["scenario_dim"], 2 * embedding_dim * self.meta_hidden)
        self.layers = nn.ModuleList(
            ScenarioAttentionLayer(embedding_dim, options["heads"], options["dropout"])
            for _ in range(options["layers"])
        )
        self.logit = nn.Linear(len(dataset.vocabulary_sizes) * embedding_dim, 1)

    def forward(self, ids: dict[str, Tensor]) -> Tensor:
        x = torch.stack([table(ids[name]) for name, table in self.tables.items()], 1)
        up_weight, down_weight = self.generator(self.scenarios(ids[SCENARIO_COLUMN]).relu()).chunk(2, dim=1)
        up_weight = up_weight.view(-1, self.embedding_dim, self.meta_hidden)
        down_weight = down_weight.view(-1, self.meta_hidden, self.embedding_dim)
        for layer in self.layers:
            x = layer(x, up_weight, down_weight)
        return self.logit(x.flatten(1)).squeeze(1)


def measure_training_throughput(
    model_name: str, dataset: SyntheticDataset, batch_size: int, step_count: int, bf16: bool, device: str
) -> float:
    model = {"SATrans": SATrans}[model_name](dataset).to(device)
    timer = ThroughputTimer(batch_size, step_count, device)
    optimizer = torch.optim.Adam(model.parameters())
    if bf16:
        enable_bf16_autocast(model, device)
    for columns in timer.wrap_batches(generate_training_batches(dataset, batch_size, step_count)):
        ids = {name: column.to(device) for name, column in columns.items()}
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(model(ids), ids[LABEL].float()).backward()
        optimizer.step()
    return timer.rows_per_second
