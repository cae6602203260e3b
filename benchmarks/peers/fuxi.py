"""GDCN built from FuxiCTR's layers and `BaseModel`, because its wheel contains no model classes."""

import tempfile

import torch
from fuxictr.features import FeatureMap
from fuxictr.pytorch.layers import FeatureEmbedding, MLP_Block
from fuxictr.pytorch.models import BaseModel
from torch import Tensor, nn

from benchmarks.architectures import ARCHITECTURES
from benchmarks.peers.common import enable_bf16_autocast, generate_batches, generate_training_batches
from benchmarks.synthetic import LABEL, SyntheticDataset
from benchmarks.timing import ThroughputTimer, measure_median_seconds


class GDCN(BaseModel):
    def __init__(self, dataset: SyntheticDataset, device: str = "cpu") -> None:
        options = ARCHITECTURES["GDCN"]
        features = FeatureMap("benchmark", ".")
        features.labels = [LABEL]
        for name, size in dataset.column_sizes.items():
            features.features[name] = {"source": "", "type": "categorical", "vocab_size": size}
        gpu = 0 if device == "cuda" else -1
        super().__init__(features, gpu=gpu, verbose=0, model_root=tempfile.gettempdir(), metrics=["AUC"])
        input_dim = len(dataset.vocabulary_sizes) * options["embedding_dim"]
        layers = range(options["cross_layers"])
        self.embedding = FeatureEmbedding(features, options["embedding_dim"])
        self.crosses = nn.ModuleList(nn.Linear(input_dim, input_dim) for _ in layers)
        self.gates = nn.ModuleList(nn.Linear(input_dim, input_dim, bias=False) for _ in layers)
        self.mlp = MLP_Block(
            input_dim,
            options["hidden_units"],
            dropout_rates=options["dropout"],
            batch_norm=options["batch_norm"],
        )
        self.logit = nn.Linear(input_dim + options["hidden_units"][-1], 1)
        self.compile("adam", "binary_crossentropy", 1e-3)
        self.reset_parameters()
        self.model_to_device()
        self._max_gradient_norm = 10.0  # The default of `BaseModel.fit`.

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        hidden = embeddings = self.embedding(self.get_inputs(inputs), flatten_emb=True)
        for cross, gate in zip(self.crosses, self.gates, strict=True):
            hidden = embeddings * cross(hidden) * gate(hidden).sigmoid() + hidden
        return {"y_pred": self.output_activation(self.logit(torch.cat([hidden, self.mlp(embeddings)], 1)))}


def measure_training_throughput(
    model_name: str, dataset: SyntheticDataset, batch_size: int, step_count: int, bf16: bool, device: str
) -> float:
    model = {"GDCN": GDCN}[model_name](dataset, device)
    timer = ThroughputTimer(batch_size, step_count, device)
    if bf16:
        enable_bf16_autocast(model, device)
    for inputs in timer.wrap_batches(generate_training_batches(dataset, batch_size, step_count)):
        model.train_step(inputs)
    return timer.rows_per_second


def measure_forward_seconds(
    dataset: SyntheticDataset, batch_size: int, repeat_count: int, bf16: bool
) -> float:
    model, [inputs] = GDCN(dataset).eval(), generate_batches(dataset, batch_size, 1)
    if bf16:
        enable_bf16_autocast(model)
    with torch.no_grad():
        return measure_median_seconds(lambda: model(inputs), repeat_count)
