"""The input specification of a network (`Shape`) and its input tensors (`Embedded`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from torch import Tensor


@dataclass(frozen=True)
class SequenceShape:
    """The sizes of an `EmbeddedSequence`."""

    names: tuple[str, ...]
    """The fields of one step: the behavior sequence, then the lists that are parallel to it."""
    widths: tuple[int, ...]
    """The embedding dimension of each of these fields."""
    length: int
    """The maximum number of steps."""
    has_age: bool = False
    """Whether the steps have timestamps, and therefore an `EmbeddedSequence.age`."""

    @property
    def dim(self) -> int:
        """The sum of `widths`, which is the last dimension of `EmbeddedSequence.embeddings`."""
        return sum(self.widths)


@dataclass(frozen=True)
class Shape:
    """The data-dependent sizes that `CTRModel.build_network` receives."""

    widths: tuple[int, ...]
    """The embedding dimension of each field in `Embedded.flat`."""
    scenarios: int = 1
    """The number of scenario ids. Id 0 is the out-of-vocabulary scenario, or the only scenario."""
    scenario_fields: tuple[int, ...] = ()
    """The field indices of the scenario columns."""
    scenario_sizes: tuple[int, ...] = ()
    """The number of ids of each scenario column. Id 0 is the out-of-vocabulary value."""
    labels: int = 1
    """The number of labels, which is the number of logits per row."""
    names: tuple[str, ...] = ()
    """The name of each field in `Embedded.flat`."""
    sequences: Mapping[str, SequenceShape] = field(default_factory=dict, hash=False)
    """The sizes of each entry of `Embedded.sequences`. Empty if the dataset has no behavior sequence."""

    @property
    def label_axis(self) -> tuple[int, ...]:
        """The trailing dimensions of the logits: `(labels,)`, or `()` for a single label."""
        return (self.labels,) if self.labels > 1 else ()

    @property
    def fields(self) -> int:
        """The number of fields."""
        return len(self.widths)

    @property
    def total_width(self) -> int:
        """The sum of `widths`, which is the last dimension of `Embedded.flat`."""
        return sum(self.widths)

    def get_slice(self, name: str) -> slice:
        """Return the columns of a field in `Embedded.flat`.

        Args:
            name: One of `names`.

        Returns:
            A slice for the last dimension.

        Raises:
            KeyError: If there is no such field.
        """
        if name not in self.names:
            raise KeyError(f"There is no field named {name!r}. The fields are {list(self.names)}.")
        index = self.names.index(name)
        return slice(sum(self.widths[:index]), sum(self.widths[: index + 1]))


class EmbeddedSequence(NamedTuple):
    """A behavior sequence after the embedding lookup.

    Steps are ordered from oldest to newest and padded on the left, so index -1 is the newest step.
    """

    embeddings: Tensor
    """(rows, length, dim): the concatenated embeddings of the fields of each step. Zero at padding."""
    mask: Tensor
    """(rows, length) bool: True at a step, and False at padding."""
    age: Tensor | None
    """(rows, length): log(1 + hours from the step to the row's time). None without `has_age`."""
    target: Tensor
    """(rows, dim): the embeddings of the row's own item, in the layout of a step. Zero for a parallel list
    that shares no table."""
    matches: Tensor
    """(rows, length, fields) bool: whether a field of the step has the same id as the row's own item."""


class SequenceGroups(NamedTuple):
    """The `EmbeddedSequence` of groups of rows, in each of which the rows have the same steps."""

    embeddings: Tensor
    """(groups, length, dim)."""
    mask: Tensor
    """(groups, length) bool."""
    targets: Tensor
    """(groups, size, dim)."""
    matches: Tensor
    """(groups, size, fields, length) bool."""

    @classmethod
    def from_rows(cls, sequence: EmbeddedSequence) -> Self:
        """Return one group for each row of `sequence`."""
        return cls(sequence.embeddings, sequence.mask, sequence.target[:, None], sequence.matches.mT[:, None])


class _EmbeddedTensors(NamedTuple):
    flat: Tensor
    first_order: Tensor
    scenario: Tensor
    scenario_ids: Tensor


class Embedded(_EmbeddedTensors):
    """A batch after the embedding lookup, which is the input of a network.

    A network maps it to float32 logits of shape (rows,), or (rows, labels) for multiple labels. It is a named
    tuple of the first four attributes.

    Attributes:
        flat: (rows, total_width): the concatenated embeddings of all fields.
        first_order: (rows,) or (rows, labels): the sum of the first-order weights. Zero unless `first_order`
            is set.
        scenario: (rows,) int64: the id of the row's combination of scenario values.
        scenario_ids: (rows, scenario columns) int64: the id of each scenario value.
        sequences: The behavior sequences by name. Each is embedded when it is first read.
        auxiliary_losses: Scalars that a network appends in training mode, and that are added to the loss.
    """

    sequences: Mapping[str, EmbeddedSequence]
    auxiliary_losses: list[Tensor]

    def __new__(
        cls,
        flat: Tensor,
        first_order: Tensor,
        scenario: Tensor,
        scenario_ids: Tensor,
        sequences: Mapping[str, EmbeddedSequence] | None = None,
        auxiliary_losses: list[Tensor] | None = None,
    ) -> Self:
        embedded = super().__new__(cls, flat, first_order, scenario, scenario_ids)
        embedded.sequences = {} if sequences is None else sequences
        embedded.auxiliary_losses = [] if auxiliary_losses is None else auxiliary_losses
        return embedded

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with `changes`, which shares the list `auxiliary_losses`."""
        attributes: dict[str, Any] = {"sequences": self.sequences, "auxiliary_losses": self.auxiliary_losses}
        return type(self)(**(self._asdict() | attributes | changes))
