"""Datasets on the Hugging Face Hub.

`datasets` resolves configurations and splits, and loads typed formats. Text files and zip archives are
downloaded instead, so that they are read exactly as local files are.
"""

import csv
import json
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import chain
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import xxhash

from lit_ctr.errors import DataError, LitCTRError
from lit_ctr.sources.file import NON_DATA_NAME, SPLIT_NAMES, ReadOptions, get_natural_sort_key
from lit_ctr.sources.source import format_names
from lit_ctr.utils.files import atomic_write

HUB_ID = re.compile(
    r"(?a)(?:hf://datasets/|(?![^@:]*\.))"  # A name with a file suffix is a local path.
    r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::(?:([^/]+)/)?(.+))?"  # owner/name@revision:configuration/split
)
TEXT_BUILDERS = ("csv", "text")
COMMIT_HASH = re.compile("[0-9a-f]{40}")
VALIDATION_ALIASES = ("valid", "val", "dev")


class HubFiles(NamedTuple):
    """The downloaded files of one split."""

    paths: dict[str, Path]
    """Local paths by repository path, in reading order."""
    options: ReadOptions


def load_hub_dataset(hub_id: re.Match[str], options: ReadOptions) -> Any:
    """Download one split of a Hub dataset.

    Args:
        hub_id: A match of `HUB_ID`.
        options: The parsing options for text files. The dataset card overrides their default values.

    Returns:
        `HubFiles` for text files and zip archives, and otherwise a `datasets.Dataset`.

    Raises:
        DataError: The dataset or split does not exist, or cannot be downloaded.
    """
    try:
        return _load_split(hub_id, options)
    except LitCTRError:
        raise
    except Exception as error:  # The libraries' exceptions have no common base class.
        raise DataError(
            f"{hub_id[0]} is neither a local file nor a Hub dataset that can be loaded: {error}"
        ) from error


def _load_split(hub_id: re.Match[str], options: ReadOptions) -> Any:
    from datasets import load_dataset_builder
    from huggingface_hub import cached_assets_path, hf_hub_download, is_offline_mode

    repo_id, revision, configuration, split = hub_id.groups()
    cache_directory = cached_assets_path("lit_ctr", repo_id, "datasets")
    key = xxhash.xxh3_64_hexdigest(repr((revision or "main", configuration)).encode())
    manifest_path = cache_directory / f"{key}.json"
    is_pinned = bool(COMMIT_HASH.fullmatch(revision or ""))
    if manifest_path.exists() and (is_pinned or is_offline_mode()):
        manifest = json.loads(manifest_path.read_text())
    elif is_offline_mode():
        manifest = {"commit": revision, "splits": None}
    else:
        manifest = _fetch_manifest(repo_id, revision, configuration)
        with atomic_write(manifest_path) as temporary_path:
            temporary_path.write_text(json.dumps(manifest))

    if (splits := manifest["splits"]) is None:
        builder = load_dataset_builder(repo_id, configuration, revision=(commit := manifest["commit"]))
        # After a failed request, `datasets` substitutes the commit that it cached last.
        is_cached = type(builder).__name__ == "Cache"
        if is_cached and COMMIT_HASH.fullmatch(commit or "") and builder.hash != commit:
            raise ConnectionError(
                f"commit {commit} could not be downloaded, and differs from the cached commit "
                f"{builder.hash}. Check the network connection and retry."
            )
        if builder.info.builder_name in TEXT_BUILDERS:  # `datasets` has parsed 007 as 7.
            raise FileNotFoundError(
                f"the files of {repo_id} are not cached. Open the dataset once with HF_HUB_OFFLINE unset."
            )
        builder.download_and_prepare()
        return builder.as_dataset(split or _select_split(builder.info.splits, hub_id))

    # If `datasets` finds only one split, its zip archives may contain the actual splits.
    names = next(iter(splits.values())) if len(splits) == 1 else splits[_select_split(splits, hub_id)]
    paths = {
        name: Path(hf_hub_download(repo_id, name, repo_type="dataset", revision=manifest["commit"]))
        for name in names
    }
    members = [
        (name, member) for name, path in paths.items() if _is_zip(name) for member in _list_members(path)
    ]
    if len(splits) == 1:
        archive_splits = _group_by_split(members)
        selected_split = _select_split(archive_splits or splits, hub_id)
        if archive_splits:
            members = archive_splits[selected_split]
    files = {name: path for name, path in paths.items() if not _is_zip(name)}
    for name, member in members:
        directory = cache_directory / manifest["commit"] / name
        files[f"{name}/{member}"] = _extract_member(paths[name], member, directory)
    defaults = ReadOptions()
    card_options = {
        name: value
        for name, value in manifest["options"].items()
        if getattr(options, name) == getattr(defaults, name)
    }
    return HubFiles(files, replace(options, **card_options))


def _fetch_manifest(repo_id: str, revision: str | None, configuration: str | None) -> dict[str, Any]:
    """Return the commit hash. For text and zip files, also return the files by split and the card options."""
    from datasets import load_dataset_builder
    from huggingface_hub import HfApi

    # This raises on a failed request, where `datasets` would fall back to an outdated cache.
    commit = HfApi().dataset_info(repo_id, revision=revision).sha
    builder = load_dataset_builder(repo_id, configuration, revision=commit)
    if not (data_files := builder.config.data_files):
        raise ConnectionError(
            f"the data files of {repo_id} at commit {commit} could not be listed. "
            "Check the network connection and retry."
        )
    splits = {}
    for split, urls in data_files.items():
        names = [url.partition(f"@{commit}/")[2] for url in urls]
        # Glob matches are sorted lexicographically. Any other order is explicit in the card, and is kept.
        splits[str(split)] = sorted(names, key=get_natural_sort_key) if names == sorted(names) else names
    if builder.name not in TEXT_BUILDERS and not any(map(_is_zip, chain.from_iterable(splits.values()))):
        return {"commit": commit, "splits": None}
    options = _get_card_options(builder.config) if builder.name == "csv" else {}
    return {"commit": commit, "splits": splits, "options": options}


def _get_card_options(config: Any) -> dict[str, Any]:
    """Return the `ReadOptions` fields that a dataset card sets in a `datasets` CSV configuration."""
    options = {
        # `datasets` infers these two separators from the file suffix, so they are not card options.
        "separator": None if config.sep in (",", "\t") else config.sep,
        "column_names": config.names,
        "skip_lines": config.skiprows if isinstance(config.skiprows, int) else None,
        "encoding": config.encoding,
        "quoted": False if config.quoting == csv.QUOTE_NONE else None,
    }
    if config.names and isinstance(config.header, int):  # The names replace this header.
        options["skip_lines"] = (options["skip_lines"] or 0) + config.header + 1
    return {name: value for name, value in options.items() if value is not None}


def _select_split(splits: Mapping[str, Any], hub_id: re.Match[str]) -> str:
    location, repo_id, split, names = hub_id[0], hub_id[1], hub_id[4], list(map(str, splits))
    if split is None and len(names) > 1:
        raise DataError(f"{location} has several splits: {format_names(names)}. Use '{repo_id}:train'.")
    if split is None or split in names:
        return split or names[0]
    if split in VALIDATION_ALIASES and "validation" in names:
        return "validation"
    raise DataError(
        f'{location} cannot be read. Unknown split "{split}": its splits are {format_names(names)}.'
    )


def _is_zip(name: str) -> bool:
    return name.lower().endswith(".zip")


def _list_members(archive_path: Path) -> list[str]:
    with zipfile.ZipFile(archive_path) as archive:
        paths = [PurePosixPath(member.filename) for member in archive.infolist() if not member.is_dir()]
    paths = [path for path in paths if path.suffix.lower() not in (".md", ".py", ".sh", ".yaml", ".pdf")]
    names = [str(path) for path in paths if not any(map(NON_DATA_NAME.fullmatch, path.parts))]
    return sorted(names, key=get_natural_sort_key)


def _group_by_split(members: Iterable[tuple[str, str]]) -> dict[str, list[tuple[str, str]]]:
    """Group (archive, member) pairs by the last split name in the member's path. Omit those with none."""
    splits = defaultdict(list)
    for archive, member in members:
        if names := [word for word in re.findall("[a-z]+", member.lower()) if word in SPLIT_NAMES]:
            splits["validation" if names[-1] in VALIDATION_ALIASES else names[-1]].append((archive, member))
    return splits


def _extract_member(archive_path: Path, member: str, directory: Path) -> Path:
    """Extract `member` atomically, unless an earlier call has. `_list_members` omits paths with `..`."""
    path = directory / member.lstrip("/")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory) as staging_directory, zipfile.ZipFile(archive_path) as archive:
            Path(archive.extract(member, staging_directory)).replace(path)
    return path
