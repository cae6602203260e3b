"""The architectures that lit_ctr and its peers build, expressed as lit_ctr hyperparameters."""

_MLP_OPTIONS = {"embedding_dim": 16, "hidden_units": [400, 400, 400], "dropout": 0.0}

# torch-rechub's MLP always has batch normalization.
ARCHITECTURES = {
    "GDCN": _MLP_OPTIONS | {"structure": "parallel", "cross_layers": 3, "batch_norm": False},
    "DCNv2": _MLP_OPTIONS | {"structure": "parallel", "cross_layers": 3, "batch_norm": True},
    "DeepFM": _MLP_OPTIONS | {"batch_norm": True},
    "SATrans": {
        "embedding_dim": 32,
        "encoder": "network",
        "attention": "metanet",
        "scenario_dim": 32,
        "meta_hidden": 64,
        "layers": 3,
        "heads": 4,
        "dropout": 0.1,
        "hidden_units": [],
        "field_offset": 0.0,
    },
}
