"""Scenario-specific weights, applied to the rows of each scenario in batched matrix products."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lit_ctr.nn.layers import Linear, is_eager_on_cpu

# On the CPU, a batch with at most this many distinct scenarios uses one matrix product per scenario.
_MAX_GROUPED_SCENARIOS = 32
_TILE_SIZES = tuple(2**power for power in range(1, 8))


class ScenarioTable(nn.Module):
    """One learned tensor per scenario.

    Id 0, the out-of-vocabulary scenario, has no parameters and uses the mean of the other tensors. If
    `scenario_count` is 1, the table stores a single tensor for id 0.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        initial: The initial value of every scenario's tensor.
    """

    def __init__(self, scenario_count: int, initial: Tensor) -> None:
        super().__init__()
        self.scenario_count = scenario_count
        self.weight = nn.Parameter(
            initial.detach().expand(max(scenario_count - 1, 1), *initial.shape).clone()
        )

    def forward(self, scenario: Tensor | None = None) -> Tensor:
        """Look up the tensors of scenarios.

        Args:
            scenario: Scenario ids of shape (rows,), or None for all ids.

        Returns:
            Shape (rows, *initial.shape), or (scenario_count, *initial.shape) if `scenario` is None.
        """
        table: Tensor = self.weight
        if self.scenario_count > 1:
            table = torch.cat([table.mean(0, keepdim=True), table])
        return table if scenario is None else table.index_select(0, scenario)

    @torch.no_grad()
    def inherit(self, source: ScenarioTable) -> None:
        """Copy the weights of a smaller table.

        New scenarios are initialized to the mean, so their scores and the mean are unchanged.

        Args:
            source: A table with at most as many scenarios.
        """
        self.weight.copy_(source.weight.mean(0))
        self.weight[: len(source.weight)] = source.weight


class ScenarioLinear(nn.Module):
    """A linear layer with a separate weight and bias per scenario: x W_s + b_s.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        input_dim: The input dimension.
        output_dim: The output dimension.
    """

    def __init__(self, scenario_count: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.weight = ScenarioTable(
            scenario_count, nn.init.xavier_uniform_(torch.empty(input_dim, output_dim))
        )
        self.bias = ScenarioTable(scenario_count, torch.zeros(output_dim))

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Transform each row with the weights of its scenario.

        Args:
            x: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            Shape (rows, output_dim).
        """
        return apply_scenario_linear(x, scenario, self.weight(), self.bias())


class FactoredLinear(nn.Module):
    """A `ScenarioLinear` with a shared matrix and per-scenario scales: ((x ⊙ u_s) W + b) ⊙ v_s + b_s.

    Args:
        scenario_count: The number of scenario ids, `Shape.scenarios`.
        input_dim: The input dimension.
        output_dim: The output dimension.
    """

    def __init__(self, scenario_count: int, input_dim: int, output_dim: int) -> None:
        super().__init__()
        self.shared = Linear(input_dim, output_dim)
        nn.init.xavier_uniform_(self.shared.weight)
        self.input_scale = ScenarioTable(scenario_count, torch.ones(input_dim))
        self.output_scale = ScenarioTable(scenario_count, torch.ones(output_dim))
        self.bias = ScenarioTable(scenario_count, torch.zeros(output_dim))

    def forward(self, x: Tensor, scenario: Tensor) -> Tensor:
        """Transform each row with the weights of its scenario.

        Args:
            x: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            Shape (rows, output_dim).
        """
        product = self.shared(x * self.input_scale(scenario))
        return product * self.output_scale(scenario) + self.bias(scenario)


def apply_scenario_linear(x: Tensor, scenario: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x[i] @ weight[scenario[i]] + bias[scenario[i]]` for every row i.

    Args:
        x: Shape (rows, input_dim).
        scenario: Scenario ids of shape (rows,).
        weight: Shape (scenarios, input_dim, output_dim).
        bias: Shape (scenarios, output_dim), or None.

    Returns:
        Shape (rows, output_dim).
    """
    scenario_count, input_dim, _ = weight.shape
    if scenario_count == 1:
        product = x @ weight[0]
    elif torch.compiler.is_exporting():
        # An exported graph cannot branch on tensor values. Use the variant with the smaller intermediate.
        product = (_multiply_all_and_gather if scenario_count <= input_dim else _multiply_per_row)(
            x, scenario, weight
        )
    elif is_eager_on_cpu(x) and len(unique_scenarios := scenario.unique()) <= _MAX_GROUPED_SCENARIOS:
        product = _multiply_per_scenario(x, scenario, unique_scenarios, weight)
    else:
        product = _multiply_per_tile(x, scenario, weight)
    return product if bias is None else product + bias.index_select(0, scenario).to(product.dtype)


def _multiply_per_scenario(x: Tensor, scenario: Tensor, unique_scenarios: Tensor, weight: Tensor) -> Tensor:
    order = scenario.argsort(stable=True)
    groups = x.index_select(0, order).split(scenario.bincount()[unique_scenarios].tolist())
    products = [
        group @ matrix for group, matrix in zip(groups, weight.index_select(0, unique_scenarios), strict=True)
    ]
    return torch.cat(products).index_select(0, order.argsort())


def _multiply_per_tile(x: Tensor, scenario: Tensor, weight: Tensor) -> Tensor:
    tiles = build_tiles(scenario, tile_cost=20, max_groups=None if is_eager_on_cpu(x) else weight.shape[0])
    tiled = x.index_select(0, tiles.row_indices).unflatten(0, (-1, tiles.size))
    product = torch.bmm(tiled, weight.index_select(0, scenario[tiles.representative_rows[tiles.groups]]))
    return product.flatten(0, 1).index_select(0, tiles.row_to_padded_index)


def _multiply_per_row(x: Tensor, scenario: Tensor, weight: Tensor) -> Tensor:
    return torch.bmm(x.unsqueeze(1), weight.index_select(0, scenario)).squeeze(1)


def _multiply_all_and_gather(x: Tensor, scenario: Tensor, weight: Tensor) -> Tensor:
    all_products = (x @ weight.transpose(0, 1).flatten(1)).unflatten(1, (weight.shape[0], -1))
    return all_products.gather(1, scenario[:, None, None].expand(-1, 1, weight.shape[2])).squeeze(1)


class ScenarioTiles(NamedTuple):
    """Rows sorted by group, with each group padded to a multiple of the tile size."""

    size: int
    """The number of rows per tile."""
    row_indices: Tensor
    """(tiles · size,): the batch row at each padded index. Padding repeats row 0."""
    row_to_padded_index: Tensor
    """(rows,): the padded index of each batch row."""
    groups: Tensor
    """(tiles,): the zero-based group index of each tile."""
    representative_rows: Tensor
    """(groups,): the index of one batch row of each group."""


def compute_group_keys(first_column: Tensor, other_columns: Tensor) -> Tensor:
    """Return one integer per row, equal for rows with equal ids.

    Args:
        first_column: Ids of shape (rows,).
        other_columns: Ids of shape (rows, columns).

    Returns:
        Keys of shape (rows,).
    """
    keys = first_column
    for column in other_columns.unbind(1):
        # Replacing the keys by their ranks prevents overflow.
        keys = torch.searchsorted(keys.sort().values, keys) * 2**32 + column
    return keys


def build_tiles(keys: Tensor, tile_cost: float, max_groups: int | None = None) -> ScenarioTiles:
    """Group the rows with equal keys into tiles, with the tile size that minimizes the estimated cost.

    Args:
        keys: Integer group keys of shape (rows,).
        tile_cost: The cost of copying a group's weights for one tile, in units of the cost of one row.
        max_groups: An upper bound on the number of groups, which makes the output shapes independent of the
            values of `keys`. If None, the tiles are counted, which needs one host-device synchronization.

    Returns:
        The tile layout.
    """
    row_count = keys.shape[0]
    keys, order = keys.sort(stable=True)
    index_in_group = torch.arange(row_count, device=keys.device) - torch.searchsorted(keys, keys)
    is_group_start = index_in_group == 0
    if max_groups is None:
        is_start = torch.stack([is_group_start, *(index_in_group & (size - 1) == 0 for size in _TILE_SIZES)])
        group_count, *tile_counts = is_start.sum(1).tolist()
    else:
        group_count = min(max_groups, row_count)
        tile_counts = [group_count + (row_count - group_count) // size for size in _TILE_SIZES]
    tile_count, size = row_count, 1
    # A loop, because torch.compile cannot trace `min` with a key function.
    for candidate_count, candidate_size in zip(tile_counts, _TILE_SIZES, strict=True):
        if candidate_count * (candidate_size + tile_cost) < tile_count * (size + tile_cost):
            tile_count, size = candidate_count, candidate_size

    groups, tile_indices = is_group_start.cumsum(0) - 1, (index_in_group % size == 0).cumsum(0) - 1
    padded_indices = tile_indices * size + index_in_group % size
    return ScenarioTiles(
        size,
        row_indices=order.new_zeros(tile_count * size).scatter(0, padded_indices, order),
        row_to_padded_index=order.scatter(0, order, padded_indices),
        groups=order.new_zeros(tile_count).scatter(0, tile_indices, groups),
        representative_rows=order.new_zeros(group_count).scatter(0, groups, order),
    )
