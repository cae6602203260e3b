"""Render the model card, and preserve the user's edits to it. User-supplied strings are always escaped."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import yaml

from lit_ctr.encoder import Encoder
from lit_ctr.errors import ModelFolderError
from lit_ctr.feature_store.frozen_features import FROZEN_SUFFIX
from lit_ctr.feature_store.retrieval.view import RetrievalView
from lit_ctr.hub.card_metrics import MIN_CLASS_COUNT, SplitMetrics, tabulate_retrieval_metrics
from lit_ctr.hub.manifest import CARD_FILE, ModelDescription

type CardParts = tuple[dict[str, Any], bytes]
"""The YAML front matter and the Markdown body."""

NOTES_MARKER = b"<!-- Saving again rewrites everything above this line, and keeps your notes below it. -->"
"""Separates the generated text from the user's notes. Existing cards contain it, so it must not change."""
_NOTES_MARKER_LINE = re.compile(b"(?m)^" + re.escape(NOTES_MARKER) + rb"\r?$\n?")
_FRONT_MATTER = re.compile(rb"(?ms)(?:\xef\xbb\xbf)?\s*---[ \t\r]*\n(.*?)^---[ \t\r]*$\n?")
_MARKDOWN_SYNTAX = re.compile(
    r"(?i)[^\w ,.;:'=/()%×-]"  # Everything except safe punctuation,
    r"|:(?=/)|(?<=www)\."  # characters that start an autolink,
    r"|(?<![^\W_])_|_(?![^\W_])"  # and underscores, except within a word.
)
_MAX_SCENARIO_COUNT = 30


def render_card(description: ModelDescription, encoder: Encoder) -> bytes:
    """Return a new `README.md` with the model's usage, metrics, features, configuration and terms."""
    body = "\n\n".join(filter(None, _render_paragraphs(description, encoder)))
    return _join_card(_build_metadata(description), f"\n{body}\n\n".encode() + NOTES_MARKER + b"\n")


def extract_user_edits(card: bytes, description: ModelDescription | None) -> CardParts:
    """Return the user's edits: the content of `card` that was not generated from `description`.

    `description` is None if the card has no corresponding saved model.
    """
    try:
        metadata, body = _split_card(card)
    except ModelFolderError:
        metadata, body = {}, card
    if description and isinstance(entries := metadata.get("model-index"), list):
        entries[:] = [entry for entry in entries if not _is_generated_entry(entry, description)]
        if not entries:
            del metadata["model-index"]
    for key, generated_value in (_build_metadata(description) if description else {}).items():
        if metadata.get(key) == generated_value:
            del metadata[key]
        elif isinstance(generated_value, list) and isinstance(metadata.get(key), list):
            metadata[key] = [item for item in metadata[key] if item not in generated_value]
    return metadata, _NOTES_MARKER_LINE.split(body, maxsplit=1)[-1]


def merge_user_edits(card: bytes, description: ModelDescription, previous_edits: CardParts) -> bytes:
    """Add `previous_edits` to `card`. On a conflict, the user's edits in `card` take precedence."""
    metadata, body = _split_card(card)
    edited_metadata, notes = extract_user_edits(card, description)
    previous_metadata, previous_notes = previous_edits
    for key, value in previous_metadata.items():
        if isinstance(current_items := metadata.get(key), list):
            items = value if isinstance(value, list) else [value]
            metadata[key] = current_items + [item for item in items if item not in current_items]
        elif key not in edited_metadata:
            metadata[key] = value
    if previous_notes.strip() not in notes:
        body = body.removesuffix(notes) if notes.strip() in previous_notes else body + b"\n"
        body += previous_notes
    return _join_card(metadata, body)


def set_usage_source(card: bytes, name: str, **options: str | None) -> bytes:
    """Rewrite the usage example to call `from_pretrained(name, **options)`."""
    keywords = (f"{key}={_format_literal(value)}" for key, value in options.items() if value)
    line = f"model = from_pretrained({', '.join([_format_literal(name), *keywords])})"
    return re.sub(rb"(?m)^model = from_pretrained\(.*", lambda _: line.encode(), card, count=1)


def _split_card(card: bytes) -> CardParts:
    if not (match := _FRONT_MATTER.match(card)):
        return {}, card
    try:
        return dict(yaml.safe_load(match[1]) or {}), card[match.end() :]
    except (TypeError, ValueError, yaml.YAMLError) as error:
        raise ModelFolderError(
            f"The YAML front matter of {CARD_FILE} is invalid: {error}. Correct or remove the front matter."
        ) from error


def _join_card(metadata: Mapping[str, Any], body: bytes) -> bytes:
    return f"---\n{yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)}---\n".encode() + body


def _build_metadata(description: ModelDescription) -> dict[str, Any]:
    record = description.record
    model_name = description.architecture.rpartition(".")[2]
    metadata: dict[str, Any] = {"library_name": "lit_ctr", "pipeline_tag": _get_hub_task(description)}
    metadata["tags"] = [
        "retrieval" if _is_retriever(description) else "ctr-prediction",
        "recommendation",
        model_name,
    ]
    if license_id := record.get("terms", {}).get("license"):
        metadata["license"] = license_id
    # The Hub shows these values without any of the card's text.
    test = SplitMetrics.from_record(record, "test")
    if test.overall and test.is_held_out and next(iter(test.label_counts), None) not in test.rare_labels:
        metadata["model-index"] = [_build_index_entry(description, test.overall)]
    return metadata


def _is_retriever(description: ModelDescription) -> bool:
    return "item" in (description.record.get("data") or ())


def _get_hub_task(description: ModelDescription) -> str:
    return "other" if _is_retriever(description) else "tabular-classification"


def _build_index_entry(description: ModelDescription, metrics: Mapping[str, float]) -> dict[str, Any]:
    dataset = description.record.get("training", {}).get("dataset", "unnamed")
    result = {
        "task": {"type": _get_hub_task(description)},
        "dataset": {"type": dataset, "name": dataset},
        "metrics": [{"type": name, "value": float(value)} for name, value in metrics.items()],
    }
    return {"name": description.architecture.rpartition(".")[2], "results": [result]}


def _is_generated_entry(entry: Any, description: ModelDescription) -> bool:
    """Return whether the `model-index` item `entry` lists any selection of the recorded metrics."""
    try:
        names = [metric["type"] for metric in entry["results"][0]["metrics"]]
        metrics = {name: description.record["metrics"][name] for name in names}
    except LookupError, TypeError:
        return False
    return entry == _build_index_entry(description, metrics)


def _render_paragraphs(description: ModelDescription, encoder: Encoder) -> Iterator[str]:
    record, features = description.record, encoder.describe()
    view = encoder.retrieval_view
    kind, summary, usage = _describe_retriever(view) if view else _describe_ranker(encoder)
    yield f"# {_escape_markdown(description.architecture.rpartition('.')[2])} {kind}"
    yield f"{summary} Trained with `lit_ctr`."
    yield (
        "## Usage\n\n```python\nfrom lit_ctr import from_pretrained\n\n"
        f'model = from_pretrained("./")  # this directory\n{usage}\n```'
    )
    yield "## Metrics"
    yield from _render_retrieval_metrics(record) if view else _render_metrics(record, encoder)
    yield "## Features"
    yield _render_table(features.columns, features.iter_rows())
    yield "## Configuration"
    configs = {
        "Model": description.hyperparameters,
        "Data": record.get("data"),
        "Training": record.get("training"),
    }
    for title, config in configs.items():
        lines = [
            f"  {_format_literal(key)}: {_format_literal(value)}" for key, value in (config or {}).items()
        ]
        if lines:
            yield f"{title}:\n\n```json\n{{\n{',\n'.join(lines)}\n}}\n```"
    yield "## License and privacy"
    yield from _render_terms(record.get("terms", {}), encoder)


def _describe_ranker(encoder: Encoder) -> tuple[str, str, str]:
    """Return the kind of model for the title, a summary, and the code that runs `model`."""
    is_click = encoder.outputs == ("probability",)
    outputs = "the probability of a click" if is_click else _escape_markdown(", ".join(encoder.outputs))
    example_values = "".join(f"    {_format_literal(column)}: None,\n" for column in encoder.input_columns)
    return (
        "CTR prediction model",
        f"Predicts {outputs} from raw feature values.",
        f"row = {{  # replace with your feature values; None is a missing value\n{example_values}}}\n"
        "print(model.predict([row]))  # also accepts a file or a DataFrame",
    )


def _describe_retriever(view: RetrievalView) -> tuple[str, str, str]:
    """Return the same as `_describe_ranker`. The code has no id, which a deletion would have to erase."""
    item = _escape_markdown(view.columns.item)
    accepted = "ids or names" if view.columns.item_name else "ids"
    return (
        "retrieval model",
        f"Recommends the next {item} for a history, from a catalog of {len(view.catalog):,} items.",
        f"history = []  # replace with item {accepted}, oldest first\n"
        'print(model.recommend({"history": history}, top_k=10))',
    )


def _render_terms(terms: Mapping[str, str], encoder: Encoder) -> Iterator[str]:
    yield _escape_markdown(terms.get("credit"))
    if "license" in terms:
        yield f"License: {_escape_markdown(terms['license'])}."
    yield "The encoder contains values from the training data, including ids. Protect it like that data."
    if encoder.point_in_time_view:
        yield (
            "Its point-in-time features store each hashed id's first and last timestamps, impression count "
            "and label sums."
        )
    if (view := encoder.retrieval_view) and len(view.histories):
        yield (
            f"It stores every {_escape_markdown(view.columns.item)} of each hashed "
            f"{_escape_markdown(view.columns.user)}{', with its time' * bool(view.columns.time)}."
        )
    for entity_column, item_column in (encoder.settings.history or {}).items():
        yield (
            f"It stores the last clicked {_escape_markdown(item_column)} values of each "
            f"{_escape_markdown(entity_column)}, with their timestamps."
        )
    for key, table in encoder.preprocessor.feature_tables.tables.items():
        columns = _escape_markdown(", ".join(table.columns))
        yield f"It stores a feature table keyed by {_escape_markdown(key)}: {columns}."


def _render_metrics(record: Mapping[str, Any], encoder: Encoder) -> Iterator[str]:
    """Yield a section for the test set and one for the validation set. The first has the scenarios."""
    splits = [SplitMetrics.from_record(record, split) for split in ("test", "val")]
    if not (splits := [split for split in splits if split.metrics]):
        yield "No metrics were recorded."
    if any(FROZEN_SUFFIX in name for split in splits for name in split.overall):
        yield (
            f"Metrics with the suffix `{FROZEN_SUFFIX}` use features that are frozen after training, and "
            "describe the model as it is loaded. The others require online features, updated through "
            "`observe`."
        )
    labels = encoder.settings.named_labels
    for split in splits:
        yield from _describe_split(split, record, encoder.settings.amounts)
        yield _render_metric_table(
            "metric", {name: {"value": value} for name, value in split.overall.items()}
        )
        yield _render_metric_table("metric", split.build_label_table(labels))
        if split is splits[0] and (split.scenario_counts or encoder.schema.scenarios):
            by_scenario = split.build_scenario_table(labels)
            if 0 < len(by_scenario) <= _MAX_SCENARIO_COUNT:
                yield f"The scenarios with at least {MIN_CLASS_COUNT} positive and negative labels:"
                yield _render_metric_table("scenario", by_scenario)
            else:
                yield "`config.json` has the metrics by scenario. Those of a small scenario are unreliable."


def _render_retrieval_metrics(record: Mapping[str, Any]) -> Iterator[str]:
    splits = [SplitMetrics.from_record(record, split) for split in ("test", "val")]
    if not (splits := [split for split in splits if split.metrics]):
        yield "No metrics were recorded."
    for split in splits:
        title = "Test set" if split.split == "test" else "Validation set"
        yield f"### {title}{'' if split.is_held_out else ' (not held out)'}"
        if evaluation := record.get("evaluation", {}).get(split.split):
            exclusion = ", without the items of their history" * evaluation["exclude_seen"]
            yield f"Each of {evaluation['users']:,} users searches the entire catalog{exclusion}."
        rows = {
            f"{row.pop('method')}, top {row.pop('k')}": row
            for row in tabulate_retrieval_metrics(split.metrics)
        }
        yield _render_metric_table("method", rows)


def _describe_split(split: SplitMetrics, record: Mapping[str, Any], amounts: Sequence[str]) -> Iterator[str]:
    if split.is_held_out:
        yield "### Test set"
    elif split.split == "test":
        yield "### Test set (not held out)"
        yield "These rows are the model's training or validation set, so the metrics are optimistic."
    else:
        yield "### Validation set (not held out)"
        refit_note = (
            " The model was then trained on that set too, and the metrics are from before that refit."
        )
        yield (
            "A fit selects and calibrates the weights on its validation set, so these metrics are optimistic."
            + refit_note * ("refit_on" in record.get("training", {}))
        )
    yield "\n".join(
        f"- {_escape_markdown(label)}: {positive_count:,} positive and {negative_count:,} negative labels"
        + ", too few for reliable metrics" * (label in split.rare_labels)
        for label, (positive_count, negative_count) in split.label_counts.items()
        if label not in amounts
    )


def _render_metric_table(index_title: str, rows: Mapping[str, Mapping[str, float]]) -> str:
    columns = sorted({column for values in rows.values() for column in values})
    formatted_rows = [
        [row_name, *(f"{values[column]:.4f}" if column in values else "" for column in columns)]
        for row_name, values in rows.items()
    ]
    return _render_table([index_title, *columns], formatted_rows) if rows else ""


def _render_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = ["| " + " | ".join(map(_escape_markdown, row)) + " |" for row in [header, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def _escape_markdown(value: Any) -> str:
    return "" if value is None else _MARKDOWN_SYNTAX.sub(lambda match: f"&#{ord(match[0])};", str(value))


def _format_literal(value: Any) -> str:
    """Serialize a value as single-line JSON, with Markdown code fences and HTML tags escaped.

    The result for a string is also a valid Python literal.
    """
    line = json.dumps(value, ensure_ascii=False, default=str)
    return re.sub("[`<\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", line)
