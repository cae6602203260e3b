"""Ma et al., "Modeling Task Relationships in Multi-task Learning with Multi-gate Mixture-of-Experts",
KDD 2018. Each pair of a label and a scenario is a task."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lit_ctr.models import DROPOUT, DROPOUT_CHOICES
from lit_ctr.nn import MLP, Embedded, Shape
from lit_ctr.nn.checks import check_counts, check_layer_sizes
from lit_ctr.nn.towers import ExpertGate, PerLabelModule, ScenarioTower
from lit_ctr.training.module import CTRModel


class MMoENetwork(nn.Module):
    """The network of `MMoE`: logit_t = Tower_st(Σ_k softmax(E W_st)_k Expert_k(E)), for scenario s."""

    def __init__(
        self,
        shape: Shape,
        expert_count: int,
        expert_units: Sequence[int],
        tower_units: Sequence[int],
        dropout: float,
    ) -> None:
        super().__init__()
        self.experts = nn.ModuleList(
            MLP(shape.total_width, expert_units, dropout) for _ in range(expert_count)
        )
        self.gate = PerLabelModule.from_factory(
            shape.labels, ExpertGate, shape.scenarios, shape.total_width, expert_count
        )
        self.tower = PerLabelModule.from_factory(
            shape.labels, ScenarioTower, shape.scenarios, expert_units[-1], tower_units, dropout
        )

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        flat, scenario = embedded.flat, embedded.scenario
        return self.tower(self.gate(flat, scenario, *(expert(flat) for expert in self.experts)), scenario)


class MMoE(CTRModel):
    """A multi-gate mixture of shared expert MLPs, with a gate and a tower per scenario s and label t.

        logit_t = Tower_st(Σ_k softmax(E W_st)_k Expert_k(E))

    Args:
        experts: The number of experts.
        expert_units: The size of each layer of an expert.
        tower_units: The size of each layer of a tower.
        dropout: The dropout probability of the hidden layers.
    """

    several_labels = True
    search_space = DROPOUT_CHOICES | {"experts": [2, 4, 8]}

    def __init__(
        self,
        experts: int = 4,
        expert_units: Sequence[int] = (64, 64),
        tower_units: Sequence[int] = (32,),
        dropout: float = DROPOUT,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_counts(experts=experts)
        check_layer_sizes(expert_units=expert_units, tower_units=tower_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return MMoENetwork(
            shape, options["experts"], options["expert_units"], options["tower_units"], options["dropout"]
        )
