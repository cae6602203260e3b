"""Per-scenario and per-label modules: towers, expert gates and network copies."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor, nn

from lit_ctr.nn.inputs import Embedded, Shape
from lit_ctr.nn.layers import Dropout
from lit_ctr.nn.scenario import FactoredLinear, ScenarioLinear, ScenarioTable, apply_scenario_linear


class ScenarioMLP(nn.Module):
    """An MLP with separate weights per scenario: Linear → ReLU → Dropout for each hidden layer.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        input_dim: The input dimension.
        hidden_units: The size of each hidden layer.
        dropout: The dropout probability after each hidden layer.
        factored: Whether the hidden layers are `FactoredLinear` instead of `ScenarioLinear`.
    """

    def __init__(
        self,
        scenario_count: int,
        input_dim: int,
        hidden_units: Sequence[int],
        dropout: float,
        factored: bool = False,
    ) -> None:
        super().__init__()
        dims = [input_dim, *hidden_units]
        layer_class = FactoredLinear if factored else ScenarioLinear
        self.layers = nn.ModuleList(layer_class(scenario_count, *pair) for pair in pairwise(dims))
        self.dropout = Dropout(dropout)
        self.output_dim = dims[-1]

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Transform each row with the weights of its scenario.

        Args:
            x: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            Shape (rows, output_dim).
        """
        for layer in self.layers:
            x = self.dropout(layer(x, scenario).relu())
        return x


class ScenarioLogit(nn.Module):
    """A per-scenario output layer, x · w_s + b_s.

    It uses no matrix product, so autocast leaves it in float32.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        initial_weight: The initial value of every w_s, of shape (input_dim,).
    """

    def __init__(self, scenario_count: int, initial_weight: Tensor) -> None:
        super().__init__()
        self.weight = ScenarioTable(scenario_count, initial_weight)
        self.bias = ScenarioTable(scenario_count, torch.zeros(()))

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Compute one logit per row with the weights of its scenario.

        Args:
            x: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            Logits of shape (rows,).
        """
        return (x * self.weight(scenario)).sum(1) + self.bias(scenario)


class ScenarioTower(nn.Module):
    """A per-scenario MLP followed by a per-scenario output layer.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        input_dim: The input dimension.
        hidden_units: The size of each hidden layer.
        dropout: The dropout probability after each hidden layer.
        factored: Whether the hidden layers are `FactoredLinear` instead of `ScenarioLinear`.
    """

    def __init__(
        self,
        scenario_count: int,
        input_dim: int,
        hidden_units: Sequence[int],
        dropout: float,
        factored: bool = False,
    ) -> None:
        super().__init__()
        self.mlp = ScenarioMLP(scenario_count, input_dim, hidden_units, dropout, factored)
        self.logit = ScenarioLogit(scenario_count, _sample_linear_weight(self.mlp.output_dim))

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Compute one logit per row with the weights of its scenario.

        Args:
            x: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            Logits of shape (rows,).
        """
        return self.logit(self.mlp(x, scenario), scenario)


class ExpertGate(nn.Module):
    """A per-scenario softmax gate over the expert outputs f_k: Σ_k softmax(x W_s)_k f_k.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        input_dim: The dimension of the gate input x.
        expert_count: The number of experts.
    """

    def __init__(self, scenario_count: int, input_dim: int, expert_count: int) -> None:
        super().__init__()
        self.weight = ScenarioTable(scenario_count, _sample_linear_weight(input_dim, expert_count))

    def forward(self, x: Tensor, scenario: Tensor, *expert_outputs: Tensor) -> Tensor:
        """Compute the gated mixture of the experts.

        Args:
            x: The gate input, of shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).
            *expert_outputs: One tensor of shape (rows, dim) per expert.

        Returns:
            Shape (rows, dim).
        """
        gate_weights = apply_scenario_linear(x, scenario, self.weight()).softmax(1)
        return (gate_weights.unsqueeze(2) * torch.stack(expert_outputs, 1)).sum(1)


class PerLabelModule(nn.ModuleList):
    """One module per label, with the outputs stacked along a new last dimension."""

    @classmethod
    def from_factory(cls, label_count: int, factory: Callable[..., nn.Module], *args: object) -> nn.Module:
        """Call `factory(*args)` once per label. If `label_count` is 1, return that module unwrapped."""
        return factory(*args) if label_count == 1 else cls(factory(*args) for _ in range(label_count))

    def forward(self, *inputs: Tensor) -> Tensor:
        """Apply each label's module.

        Args:
            *inputs: A tensor of shape (rows, dim, labels) is split by label. Any other tensor is passed to
                every module unchanged.

        Returns:
            Shape (*module output shape, labels).
        """
        inputs_by_label = [x.unbind(2) if x.dim() == 3 else [x] * len(self) for x in inputs]
        return torch.stack(
            [module(*module_inputs) for module, *module_inputs in zip(self, *inputs_by_label, strict=True)],
            dim=-1,
        )


class NetworkPerLabel(nn.ModuleList):
    """A multi-task network made of one copy of a single-label network per label, on shared embeddings.

    Args:
        shape: The input specification, with `labels` greater than 1.
        build_network: Builds a single-label network from a `Shape`.
    """

    def __init__(self, shape: Shape, build_network: Callable[[Shape], nn.Module]) -> None:
        super().__init__(build_network(replace(shape, labels=1)) for _ in range(shape.labels))

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits of all labels.

        Args:
            embedded: The embedded batch, whose `first_order` has shape (rows, labels).

        Returns:
            Logits of shape (rows, labels).
        """
        inputs_by_label = (embedded._replace(first_order=column) for column in embedded.first_order.unbind(1))
        return torch.stack(
            [network(inputs) for network, inputs in zip(self, inputs_by_label, strict=True)], dim=-1
        )


def _sample_linear_weight(input_dim: int, *output_dims: int) -> Tensor:
    """Sample a tensor of shape (input_dim, *output_dims) with the default initialization of `nn.Linear`."""
    return torch.empty(input_dim, *output_dims).uniform_(-(input_dim**-0.5), input_dim**-0.5)
