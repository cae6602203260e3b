"""Sheng et al., "One Model to Serve All: Star Topology Adaptive Recommender for Multi-Domain CTR
Prediction", CIKM 2021."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.models import DROPOUT, DROPOUT_CHOICES
from lit_ctr.nn import MLP, Dropout, Embedded, Logit, Shape
from lit_ctr.nn.checks import check_layer_sizes
from lit_ctr.nn.scenario import FactoredLinear, ScenarioTable, apply_scenario_linear
from lit_ctr.nn.towers import PerLabelModule, ScenarioLogit
from lit_ctr.training.module import CTRModel

PRIOR_ROW_COUNT = 16
MOMENTUM = 0.1
EPSILON = 1e-5


class ScenarioMoments(nn.Module):
    """The mean and variance per scenario: batch statistics in training mode, otherwise running statistics.

    A batch may contain zero or one row of a scenario, so the scenario's statistics are smoothed with
    `PRIOR_ROW_COUNT` pseudo-rows from the distribution of the full batch. The out-of-vocabulary scenario
    therefore has the statistics of all rows.
    """

    mean: Tensor
    variance: Tensor
    batches: Tensor

    def __init__(self, scenario_count: int, dim: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(scenario_count, dim))
        self.register_buffer("variance", torch.ones(scenario_count, dim))
        self.register_buffer("batches", torch.zeros((), dtype=torch.int64))

    def forward(self, x: Tensor, scenario: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the variance of `x` (rows, dim), each of shape (scenario_count, dim)."""
        if not self.training or x.shape[0] == 1:
            return self.mean, self.variance
        row_counts = x.new_full((len(self.mean), 1), PRIOR_ROW_COUNT).index_add(
            0, scenario, x.new_ones(len(x), 1)
        )

        def compute_smoothed_mean(values: Tensor) -> Tensor:
            sums = torch.zeros_like(self.mean).index_add(0, scenario, values)
            return (sums + sums.sum(0) * (PRIOR_ROW_COUNT / len(x))) / row_counts

        batch_mean = x.mean(0)
        centered = x - batch_mean
        offset = compute_smoothed_mean(centered)
        mean = batch_mean + offset
        variance = (compute_smoothed_mean(centered.square()) - offset.square()).clamp(min=0)
        self._update_running_statistics(mean, variance)
        return mean, variance

    @torch.no_grad()
    def _update_running_statistics(self, mean: Tensor, variance: Tensor) -> None:
        self.batches += 1
        # Use a cumulative average at first: the initial variance of 1 would dominate that of small
        # embeddings.
        rate = self.batches.to(mean.dtype).reciprocal().clamp(min=MOMENTUM)
        self.mean.lerp_(mean, rate)
        self.variance.lerp_(variance, rate)

    @torch.no_grad()
    def inherit(self, source: ScenarioMoments) -> None:
        """Copy the statistics of `source`. New scenarios copy those of the out-of-vocabulary scenario."""
        self.batches.copy_(source.batches)
        for target_buffer, source_buffer in ((self.mean, source.mean), (self.variance, source.variance)):
            target_buffer.copy_(source_buffer[0])
            target_buffer[: len(source_buffer)] = source_buffer


class PartitionedNorm(nn.Module):
    """Partitioned normalization for scenario s: (γ ⊙ γ_s) ⊙ (x - μ_s) / √(σ_s² + ε) + (β + β_s)."""

    def __init__(self, scenario_count: int, dim: int) -> None:
        super().__init__()
        self.moments = ScenarioMoments(scenario_count, dim)
        self.gain = nn.Parameter(torch.ones(dim))
        self.shift = nn.Parameter(torch.zeros(dim))
        self.scenario_gain = ScenarioTable(scenario_count, torch.ones(dim))
        self.scenario_shift = ScenarioTable(scenario_count, torch.zeros(dim))

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Normalize `x` of shape (rows, dim) with the statistics of `scenario`, of shape (rows,)."""
        x = x.to(self.gain.dtype)
        mean, variance = self.moments(x, scenario)
        scale = self.gain * self.scenario_gain() * (variance + EPSILON).rsqrt()
        shift = self.shift + self.scenario_shift()
        centered = x - mean.index_select(0, scenario)
        return torch.addcmul(shift.index_select(0, scenario), centered, scale.index_select(0, scenario))


class StarLinear(nn.Module):
    """The star topology layer x (W ⊙ W_s) + (b + b_s). W_s is initialized to ones and b_s to zeros."""

    def __init__(self, scenario_count: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(input_dim, output_dim)))
        self.bias = nn.Parameter(torch.zeros(output_dim))
        self.scenario_weight = ScenarioTable(scenario_count, torch.ones(input_dim, output_dim))
        self.scenario_bias = ScenarioTable(scenario_count, torch.zeros(output_dim))

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Transform each row with the weights of its scenario.

        Args:
            x: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            Shape (rows, output_dim).
        """
        weight, bias = self.weight * self.scenario_weight(), self.bias + self.scenario_bias()
        return apply_scenario_linear(x, scenario, weight, bias)


class STARNetwork(nn.Module):
    """The network of `STAR`: logit = Star_s(PartitionedNorm_s(E)) + Auxiliary(E).

    The embeddings E include those of the scenario columns.
    """

    def __init__(
        self,
        shape: Shape,
        hidden_units: Sequence[int],
        auxiliary_units: Sequence[int],
        dropout: float,
        factored: bool = False,
    ) -> None:
        super().__init__()
        dims, layer_class = [shape.total_width, *hidden_units], FactoredLinear if factored else StarLinear
        self.norm = PartitionedNorm(shape.scenarios, shape.total_width)
        self.layers = nn.ModuleList(layer_class(shape.scenarios, *pair) for pair in pairwise(dims))
        self.dropout = Dropout(dropout)
        # The output layer is the product of shared weights and of factors per scenario and label.
        self.logit_weight = nn.Parameter(torch.empty(dims[-1]).uniform_(-1, 1) / dims[-1] ** 0.5)
        self.logit = PerLabelModule.from_factory(
            shape.labels, ScenarioLogit, shape.scenarios, torch.ones(dims[-1])
        )
        self.auxiliary = MLP(shape.total_width, auxiliary_units)
        self.auxiliary_logit = Logit(self.auxiliary.output_dim, shape.labels)

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        scenario = embedded.scenario
        hidden = self.norm(embedded.flat, scenario)
        for layer in self.layers:
            hidden = self.dropout(layer(hidden, scenario).relu())
        star_logits = self.logit(hidden * self.logit_weight, scenario)
        return star_logits + self.auxiliary_logit(self.auxiliary(embedded.flat))


class STAR(CTRModel):
    """An MLP whose weights are products of shared and per-scenario weights, plus an auxiliary MLP.

        logit = Star_s(PartitionedNorm_s(E)) + Auxiliary(E)        with layers x (W ⊙ W_s) + (b + b_s)

    The paper samples each batch from one scenario. Here a batch mixes scenarios, so the normalization
    statistics of each scenario are smoothed with 16 pseudo-rows from the distribution of the batch. Inference
    uses running statistics only.

    Args:
        hidden_units: The size of each star topology layer.
        auxiliary_units: The size of each hidden layer of the auxiliary MLP.
        dropout: The dropout probability of the star topology layers.
        factored: Whether each scenario scales the rows and columns of a shared matrix instead of having a
            separate matrix. Defaults to True for more than 32 scenarios, unless `embedding_dim` is set.
    """

    several_labels = True
    automatic = (*CTRModel.automatic, "factored")
    search_space = DROPOUT_CHOICES

    def __init__(
        self,
        hidden_units: Sequence[int] = (64, 32),
        auxiliary_units: Sequence[int] = (16,),
        dropout: float = DROPOUT,
        factored: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_layer_sizes(hidden_units=hidden_units, auxiliary_units=auxiliary_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        names = ("hidden_units", "auxiliary_units", "dropout", "factored")
        return STARNetwork(shape, **{name: self.hparams[name] for name in names})
