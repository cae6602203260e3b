"""Download models from the Hugging Face Hub and push them to it, one commit at a time."""

import glob
import re
import traceback
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import Any

import huggingface_hub as hf

from lit_ctr.errors import LitCTRError, ModelFolderError, SettingsError
from lit_ctr.hub import model_card
from lit_ctr.hub.manifest import (
    CARD_FILE,
    CONFIG_FILE,
    ENCODER_PREFIX,
    MODEL_FORMAT,
    WEIGHTS_FILE,
    DirectoryManifest,
    read_directory,
    read_manifest,
)
from lit_ctr.hub.saved_model import RECIPE_FILE, REPLAY_FILE, SavedModel, save_model
from lit_ctr.utils.files import StagingDirectory
from lit_ctr.utils.hub_revisions import resolve_commit
from lit_ctr.utils.locations import PathOrURL, require_local_path
from lit_ctr.utils.logging import log_info

_MODEL_FILE_PATTERNS = (CONFIG_FILE, CARD_FILE, WEIGHTS_FILE, f"{ENCODER_PREFIX}*", RECIPE_FILE, REPLAY_FILE)
_THIRD_PARTY_MODEL_FILE = re.compile(
    r"[^/]+\.(safetensors|bin|pth?|onnx|gguf|h5|keras|pb|tflite|msgpack|joblib|pkl|skops|cbm)|model_index\.json"
)
_LOGIN_HINT = "Log in with `hf auth login`, or pass token."


def download_model(
    repo_id: str,
    revision: str | None,
    subfolder: str | None,
    token: str | bool | None = None,
    cache_dir: PathOrURL | None = None,
    local_files_only: bool = False,
) -> Path:
    """Download only the model's files from `repo_id`, and return their cache directory.

    A failed request raises `ModelFolderError`. The cache is used without a request only in offline mode, with
    `local_files_only`, or if `revision` is a full commit hash.
    """
    prefix = _get_path_prefix(subfolder)
    cache_path = (
        require_local_path(cache_dir, "cache_dir", "the Hub client links files") if cache_dir else None
    )

    def download_snapshot(snapshot_revision: str | None) -> Path:
        snapshot_path = hf.snapshot_download(
            repo_id,
            revision=snapshot_revision,
            allow_patterns=[glob.escape(prefix) + pattern for pattern in _MODEL_FILE_PATTERNS],
            token=token,
            cache_dir=cache_path,
            local_files_only=local_files_only,
        )
        return Path(str(snapshot_path))

    with _translate_hub_errors(f"Cannot load {repo_id} from the Hub", revision):
        commit = None if local_files_only else resolve_commit(repo_id, "model", revision, token)
        # A download by branch name records the branch for offline mode, but on any HTTP error it returns
        # the previously cached commit. A snapshot's directory is named after its commit.
        snapshot = download_snapshot(revision)
        if commit not in (None, snapshot.name):
            snapshot = download_snapshot(commit)
    if not (snapshot / prefix / CONFIG_FILE).is_file():
        raise ModelFolderError(
            f"{repo_id} contains no lit_ctr model: {prefix}{CONFIG_FILE} is missing. Check the repository "
            "id, `revision` and `subfolder`."
        )
    return snapshot / prefix


def push_model(model: SavedModel, repo_id: str, **options: Any) -> hf.CommitInfo:
    """Upload `model` to the Hub. `options` are passed as keyword arguments to `push_directory`."""
    with StagingDirectory() as staging_directory:
        return push_directory(save_model(model, staging_directory), repo_id, **options)


def push_directory(
    directory: PathOrURL,
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    commit_message: str | None = None,
) -> hf.CommitInfo:
    """Upload a saved model in one commit, which deletes the files of the model that it replaces.

    Args:
        directory: The model's local path or URL. Files that are not part of the model are not uploaded.
        repo_id: The repository, which is created if it does not exist.
        private: Unless this is False, a new repository is private, and a public one raises an error.
        token: The Hub access token.
        revision: The branch, which is created if it does not exist.
        subfolder: The model's relative path within the repository.
        commit_message: The commit message. By default, it contains the architecture's name.

    Returns:
        The new commit.
    """
    prefix, api = _get_path_prefix(subfolder), hf.HfApi(token=token)

    def copy_files(manifest: DirectoryManifest) -> tuple[DirectoryManifest, dict[str, Any]]:
        """Snapshot the files, so that a save during the upload does not change them."""
        files = {name: manifest.copy_file(name, snapshot_directory) for name in manifest.checksums}
        return manifest, files | {CONFIG_FILE: manifest.config_bytes, CARD_FILE: manifest.read_card()}

    with (
        StagingDirectory() as snapshot_directory,
        _translate_hub_errors(f"Cannot push to {repo_id}", revision),
    ):
        manifest, files = read_directory(directory, MODEL_FORMAT, copy_files)
        repo_id, parent_commit = _prepare_repository(api, repo_id, revision, public=private is False)
        previous_names, user_edits = _inspect_previous_model(
            api, repo_id, parent_commit, prefix, files.keys() - {CARD_FILE}
        )
        if card := files.pop(CARD_FILE):
            card = model_card.merge_user_edits(card, manifest.description, user_edits)
            files[CARD_FILE] = model_card.set_usage_source(
                card, repo_id, revision=revision, subfolder=subfolder
            )
        operations: list[Any] = [hf.CommitOperationAdd(prefix + name, files[name]) for name in files]
        operations += [hf.CommitOperationDelete(prefix + name) for name in previous_names - files.keys()]
        if revision:
            api.create_branch(repo_id, branch=revision, exist_ok=True)
        message = commit_message or f"Upload {manifest.description.architecture}"
        return api.create_commit(
            repo_id, operations, commit_message=message, revision=revision, parent_commit=parent_commit
        )


def _prepare_repository(
    api: hf.HfApi, repo_id: str, branch: str | None, public: bool
) -> tuple[str, str | None]:
    """Create the repository if necessary and check its visibility. Return its full id and head commit."""
    from huggingface_hub import errors

    repo_id = api.create_repo(repo_id, private=not public, exist_ok=True).repo_id
    info = api.model_info(repo_id)
    if not info.private and not public:
        raise ModelFolderError(
            f"{repo_id} is public, and a model's encoder contains raw ids from the training data, with any "
            "statistics, behavior sequences and feature tables of those users and items. Nothing was "
            "uploaded. To publish them, pass private=False (--private false on the command line)."
        )
    if info.private and public:
        log_info(f"{repo_id} remains private. Change its visibility on its settings page on the Hub.")
    with suppress(errors.RevisionNotFoundError):  # A new branch starts from the default branch.
        info = api.model_info(repo_id, revision=branch)
    return repo_id, info.sha


def _inspect_previous_model(
    api: hf.HfApi, repo_id: str, commit: str | None, prefix: str, new_names: Collection[str]
) -> tuple[set[str], model_card.CardParts]:
    """Return the files of the model that a push replaces, and the user's edits to its model card."""
    paths = api.list_repo_files(repo_id, revision=commit)
    existing_names = {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}
    manifest = None
    with StagingDirectory() as download_directory:
        for name in {CONFIG_FILE, CARD_FILE} & existing_names:
            api.hf_hub_download(repo_id, prefix + name, revision=commit, local_dir=download_directory)
        with suppress(ModelFolderError):
            manifest = read_manifest(download_directory / prefix)
        card = (download_directory / prefix / CARD_FILE).read_bytes() if CARD_FILE in existing_names else b""
    model_names = {CONFIG_FILE, *manifest.checksums} & existing_names if manifest else set()
    for name in sorted(existing_names - model_names):
        if name in new_names or (manifest is None and _THIRD_PARTY_MODEL_FILE.fullmatch(name)):
            raise ModelFolderError(
                f"{repo_id} contains {prefix}{name}, which belongs to another library's model or was added "
                "separately. Nothing was uploaded; choose another repo_id or subfolder."
            )
    return model_names, model_card.extract_user_edits(card, manifest.description if manifest else None)


def _get_path_prefix(subfolder: str | None) -> str:
    path = PurePosixPath(subfolder or "")
    if path.is_absolute() or ".." in path.parts:
        raise SettingsError(f"subfolder must be a relative path within the repository, not {subfolder!r}.")
    return "".join(f"{component}/" for component in path.parts)


@contextmanager
def _translate_hub_errors(summary: str, revision: str | None) -> Iterator[None]:
    """Convert the client's exceptions to a one-line `ModelFolderError` that begins with `summary`."""
    from huggingface_hub import errors

    try:
        with warnings.catch_warnings():
            # The client mistakes the encoder's Parquet files for a dataset in a model repository.
            warnings.filterwarnings("ignore", message="It seems that you are about to commit a data file")
            yield
    except LitCTRError:
        raise
    except (errors.HTTPError, errors.XetDownloadError, OSError, RuntimeError, ValueError) as error:
        raise ModelFolderError(" ".join(f"{summary}: {_describe_error(error, revision)}".split())) from error


def _describe_error(error: BaseException, revision: str | None) -> str:
    """Return the cause of a Hub error and its remedy."""
    from huggingface_hub import errors

    if str(error).startswith("Invalid metadata in README.md"):
        return f"the Hub rejected the model card. Fix the YAML front matter of {CARD_FILE}. {error}"
    http_error: BaseException | None = error  # The client wraps some HTTP errors as connection errors.
    while http_error is not None and not isinstance(http_error, errors.HfHubHTTPError):
        http_error = http_error.__cause__
    match http_error, http_error and http_error.response.status_code:
        case errors.RevisionNotFoundError(), _:
            return f"it has no revision {revision!r}."
        case errors.GatedRepoError(), _:
            return f"it is gated. Request access on its page on the Hub. {_LOGIN_HINT}"
        case errors.RepositoryNotFoundError(), _:
            return f"there is no such directory or repository, or you have no access to it. {_LOGIN_HINT}"
        case errors.EgressLimitError(), _:
            return "the account's download quota is exceeded. Retry later, or raise the quota on the Hub."
        case errors.DisabledRepoError(), _:
            return "the Hub has disabled it. Contact its owner."
        case _, 401:
            return f"the token is missing, invalid or expired. {_LOGIN_HINT}"
        case errors.HfHubHTTPError(server_message=server_message), 403:
            return (
                f"permission was denied (403: {server_message}). Check your account's access to the "
                "repository, the token's scope (a push needs write access), and the storage quota."
            )
        case _, 429:
            return f"the rate limit is exceeded. Wait and retry, or log in for a higher limit. {http_error}"
        case _, int(status_code) if status_code >= 500:
            return f"the Hub failed with status {status_code}. Retry later."
    # Xet raises built-in exceptions, so only the traceback identifies them.
    if any("xet" in frame.name.split("_") for frame in traceback.extract_tb(error.__traceback__)):
        return f"the Xet transfer failed. Retry, or set HF_HUB_DISABLE_XET=1 to use plain HTTP. {error}"
    if isinstance(error, errors.LocalEntryNotFoundError):
        return "it is not in the cache, and the Hub is unreachable or offline mode is enabled."
    if isinstance(error, errors.HTTPError) and http_error is None:
        return (
            f"the connection failed ({type(error).__name__}: {error}). To load a cached model, pass "
            "local_files_only=True, set HF_HUB_OFFLINE=1, or pin revision to a commit hash."
        )
    return str(error)
