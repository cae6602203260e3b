"""Tang et al., "Progressive Layered Extraction (PLE): A Novel Multi-Task Learning (MTL) Model for
Personalized Recommendations", RecSys 2020. Each pair of a label and a scenario is a task."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lit_ctr.models import DROPOUT, DROPOUT_CHOICES
from lit_ctr.nn import MLP, Embedded, Shape
from lit_ctr.nn.checks import check_counts, check_layer_sizes
from lit_ctr.nn.towers import ExpertGate, PerLabelModule, ScenarioMLP, ScenarioTower
from lit_ctr.training.module import CTRModel


class ExtractionLayer(nn.Module):
    """One extraction level of PLE.

    Task-specific experts (`own_experts`) process the task state, and shared experts the shared state. A
    task's gate (`own_gate`) mixes its experts and the shared experts into the next task state. The shared
    gate mixes the experts of all labels into the next shared state; the last level has no shared gate.
    """

    def __init__(
        self,
        shape: Shape,
        input_dim: int,
        output_dim: int,
        task_expert_count: int,
        shared_expert_count: int,
        dropout: float,
        factored: bool,
        is_last: bool,
    ) -> None:
        super().__init__()
        self.own_experts = nn.ModuleList(
            PerLabelModule.from_factory(
                shape.labels, ScenarioMLP, shape.scenarios, input_dim, [output_dim], dropout, factored
            )
            for _ in range(task_expert_count)
        )
        self.shared_experts = nn.ModuleList(
            MLP(input_dim, [output_dim], dropout) for _ in range(shared_expert_count)
        )
        self.own_gate = PerLabelModule.from_factory(
            shape.labels, ExpertGate, shape.scenarios, input_dim, task_expert_count + shared_expert_count
        )
        self.shared_gate = (
            None
            if is_last
            else ExpertGate(1, input_dim, task_expert_count * shape.labels + shared_expert_count)
        )

    def forward(self, task_state: Tensor, shared_state: Tensor, scenario: Tensor) -> tuple[Tensor, Tensor]:
        """Compute the states of the next level.

        Args:
            task_state: Shape (rows, input_dim), or (rows, input_dim, labels) for multiple labels.
            shared_state: Shape (rows, input_dim).
            scenario: Scenario ids of shape (rows,).

        Returns:
            The next task state and shared state, of dimension `output_dim`. The last level returns
            `shared_state` unchanged.
        """
        outputs = [expert(task_state, scenario) for expert in self.own_experts]
        outputs += [expert(shared_state) for expert in self.shared_experts]
        if self.shared_gate is not None:
            all_outputs = [
                label_output for output in outputs for label_output in torch.atleast_3d(output).unbind(2)
            ]
            shared_state = self.shared_gate(shared_state, scenario, *all_outputs)
        return self.own_gate(task_state, scenario, *outputs), shared_state


class PLENetwork(nn.Module):
    """The network of `PLE`: extraction levels on the embeddings, then a tower on each task's last state."""

    def __init__(
        self,
        shape: Shape,
        level_units: Sequence[int],
        scenario_experts: int,
        shared_experts: int,
        tower_units: Sequence[int],
        dropout: float,
        factored: bool = False,
    ) -> None:
        super().__init__()
        self.levels = nn.ModuleList(
            ExtractionLayer(
                shape, *pair, scenario_experts, shared_experts, dropout, factored, level == len(level_units)
            )
            for level, pair in enumerate(pairwise([shape.total_width, *level_units]), start=1)
        )
        self.tower = PerLabelModule.from_factory(
            shape.labels, ScenarioTower, shape.scenarios, level_units[-1], tower_units, dropout, factored
        )

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        task_state = shared_state = embedded.flat
        for level in self.levels:
            task_state, shared_state = level(task_state, shared_state, embedded.scenario)
        return self.tower(task_state, embedded.scenario)


class PLE(CTRModel):
    """Levels of gated shared and task-specific experts, followed by a tower per scenario and label.

    In the paper, the shared gate mixes the experts of all tasks. Here it mixes the shared experts with those
    of the row's scenario only, so the cost per row is independent of the number of scenarios.

    Args:
        level_units: The size of the single-layer experts at each level. One level gives the paper's CGC.
        scenario_experts: The number of experts per scenario and label at each level.
        shared_experts: The number of shared experts at each level.
        tower_units: The size of each layer of a tower.
        dropout: The dropout probability of the hidden layers.
        factored: Whether each scenario scales the rows and columns of a shared matrix instead of having a
            separate matrix. Defaults to True for more than 32 scenarios, unless `embedding_dim` is set.
    """

    several_labels = True
    automatic = (*CTRModel.automatic, "factored")
    search_space = DROPOUT_CHOICES | {"shared_experts": [1, 2, 4]}

    def __init__(
        self,
        level_units: Sequence[int] = (64, 64),
        scenario_experts: int = 1,
        shared_experts: int = 2,
        tower_units: Sequence[int] = (32,),
        dropout: float = DROPOUT,
        factored: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_counts(scenario_experts=scenario_experts, shared_experts=shared_experts)
        check_layer_sizes(level_units=level_units, tower_units=tower_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        names = ("level_units", "scenario_experts", "shared_experts", "tower_units", "dropout", "factored")
        return PLENetwork(shape, **{name: self.hparams[name] for name in names})
