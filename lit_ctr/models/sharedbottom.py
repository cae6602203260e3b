"""Hard parameter sharing (Caruana, "Multitask Learning", 1997). Each label and scenario is a task."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from lit_ctr.models import DROPOUT, HIDDEN_UNITS, MLP_CHOICES
from lit_ctr.nn import MLP, Embedded, Shape
from lit_ctr.nn.checks import check_layer_sizes
from lit_ctr.nn.towers import PerLabelModule, ScenarioTower
from lit_ctr.training.module import CTRModel


class SharedBottomNetwork(nn.Module):
    """The network of `SharedBottom`: logit_t = Tower_st(MLP(E)), for label t and scenario s."""

    def __init__(
        self, shape: Shape, hidden_units: Sequence[int], tower_units: Sequence[int], dropout: float
    ) -> None:
        super().__init__()
        self.bottom = MLP(shape.total_width, hidden_units, dropout)
        self.tower = PerLabelModule.from_factory(
            shape.labels, ScenarioTower, shape.scenarios, self.bottom.output_dim, tower_units, dropout
        )

    def forward(self, embedded: Embedded) -> Tensor:
        """Compute the logits.

        Args:
            embedded: The embedded batch, whose `flat` has shape (rows, total_width).

        Returns:
            Logits of shape (rows,), or (rows, labels) for multiple labels.
        """
        return self.tower(self.bottom(embedded.flat), embedded.scenario)


class SharedBottom(CTRModel):
    """A shared MLP followed by a tower per scenario s and label t.

        logit_t = Tower_st(MLP(E))

    Args:
        hidden_units: The size of each layer of the shared MLP.
        tower_units: The size of each layer of a tower.
        dropout: The dropout probability of the hidden layers.
    """

    several_labels = True
    search_space = MLP_CHOICES

    def __init__(
        self,
        hidden_units: Sequence[int] = HIDDEN_UNITS,
        tower_units: Sequence[int] = (32,),
        dropout: float = DROPOUT,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        check_layer_sizes(tower_units=tower_units)

    def build_network(self, shape: Shape) -> nn.Module:
        """Create the network for the input specification `shape`."""
        options = self.hparams
        return SharedBottomNetwork(shape, options["hidden_units"], options["tower_units"], options["dropout"])
