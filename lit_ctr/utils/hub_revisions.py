"""Resolve a Hugging Face Hub revision without falling back to the local cache."""

import re

_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")


def resolve_commit(
    repo_id: str, repo_type: str, revision: str | None, token: str | bool | None = None
) -> str | None:
    """Return the commit that `revision` points to on the Hub, or None in offline mode.

    `huggingface_hub` and `datasets` fall back to the most recently cached commit if a request fails. This
    function raises the client's exception instead. A full commit hash is returned without a request.

    Args:
        repo_id: The repository, as `owner/name`.
        repo_type: `"model"` or `"dataset"`.
        revision: A branch, tag or commit hash; by default the main branch.
        token: The Hub access token.
    """
    from huggingface_hub import HfApi, constants

    if revision and _COMMIT_HASH.fullmatch(revision):
        return revision
    if constants.is_offline_mode():
        return None
    return HfApi(token=token).repo_info(repo_id, repo_type=repo_type, revision=revision).sha
