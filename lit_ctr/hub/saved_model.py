"""Save and load a model's weights, encoder and description as JSON, safetensors and Parquet files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError

from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.hub.manifest import CARD_FILE, MODEL_FORMAT, WEIGHTS_FILE, DirectoryManifest, ModelDescription
from lit_ctr.hub.model_card import render_card
from lit_ctr.hub.writer import atomic_save, merge_existing_card, write_model_files
from lit_ctr.utils.locations import Location, PathOrURL, join_location, parse_location

if TYPE_CHECKING:
    from torch import Tensor

RECIPE_FILE, REPLAY_FILE = "recipe.yaml", "replay.json"


@dataclass
class SavedModel(ModelDescription):
    """The serializable state of a model: its description, fitted encoder and state dict."""

    encoder: Encoder
    weights: dict[str, Tensor]

    @classmethod
    def from_manifest(cls, manifest: DirectoryManifest) -> SavedModel:
        from safetensors.torch import load_file

        encoder = Encoder.from_files(manifest.read_encoder_files())
        try:
            with manifest.open_local_path(WEIGHTS_FILE) as weights_path:
                weights = load_file(weights_path)
        except SafetensorError as error:
            location = join_location(manifest.directory, WEIGHTS_FILE)
            raise ModelFolderError(
                f"{location} is corrupt: {error}. Copy or download the model again."
            ) from error
        return cls(**vars(manifest.description), encoder=encoder, weights=weights)

    def write_weights(self, path: Path) -> None:
        """Write the state dict to `path`. Tied weights are cloned, as safetensors rejects shared memory."""
        from safetensors.torch import save_file

        tensors, storage_addresses = {}, set()
        for name, weight in self.weights.items():
            tensor = weight.detach().cpu().contiguous()
            address = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if address in storage_addresses else tensor
            storage_addresses.add(address)
        try:
            save_file(tensors, path)
        except SafetensorError as error:
            raise OSError(error) from error


def save_model(
    model: SavedModel, directory: PathOrURL, extra_files: Mapping[str, bytes] | None = None
) -> Location:
    """Atomically replace the model in `directory`. Files that are not part of a model are preserved.

    Args:
        model: The model to write.
        directory: A local path or an fsspec URL.
        extra_files: Further contents to save with checksums, by relative path.

    Returns:
        The parsed `directory`.
    """
    directory = parse_location(directory)
    with atomic_save(directory, MODEL_FORMAT) as staging_directory:
        card = merge_existing_card(directory, render_card(model, model.encoder), model)
        model.write_weights(staging_directory / WEIGHTS_FILE)
        files = {CARD_FILE: card, **(extra_files or {})}
        write_model_files(staging_directory, MODEL_FORMAT, model, model.encoder.to_files(), files)
    return directory
