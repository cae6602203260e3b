"""The model architectures, one per module, and their shared defaults."""

from lit_ctr.nn.default_sizes import FIXED_DEFAULTS

HIDDEN_UNITS = FIXED_DEFAULTS["hidden_units"]
DROPOUT = 0.3
FIELD_OFFSET = 0.5
PAIRWISE_EMBEDDING_INIT = 0.01
"""For models that add all pairwise dot products to the logit, whose variance grows with this value."""

DROPOUT_CHOICES = {"dropout": [0.0, 0.1, 0.3, 0.5]}
MLP_CHOICES = DROPOUT_CHOICES | {"hidden_units": [[64], [128, 64], [256, 128]]}
"""The search space of `tune` for an MLP."""
