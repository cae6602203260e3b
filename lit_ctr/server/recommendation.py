"""The two stages of `POST /recommend`: retrieval, and then ranking."""

import polars as pl

from lit_ctr.errors import SettingsError
from lit_ctr.scoring.predictor import SCORE_COLUMN, Predictor
from lit_ctr.scoring.recommend_request import list_context_keys
from lit_ctr.scoring.recommender import Recommender
from lit_ctr.server.messages import RecommendRequest
from lit_ctr.sources.source import normalize_column_name


def recommend_and_rank(
    recommender: Recommender, ranker: Predictor | None, request: RecommendRequest
) -> tuple[int, pl.DataFrame]:
    """Return the number of retrieved items, and the best `request.top_k` of them.

    With `ranker`, the table is that of `rank`, with the retriever's score as `candidate_score`. An input of
    the ranker that is in neither the context nor its feature tables is missing.
    """
    if ranker is None:
        if request.weights is not None:
            raise SettingsError("`weights` requires a ranking model, but this server has only a retriever.")
        items = recommender.recommend(request.context, request.top_k, request.exclude_seen)
        return len(items), items

    # The retriever rejects a context with only unknown keys, so it gets none that are meant for the ranker.
    ranker_keys = set(
        map(normalize_column_name, ranker.encoder.input_columns + ranker.encoder.optional_columns)
    )
    ranker_keys -= set(map(normalize_column_name, list_context_keys(recommender.encoder)))
    context = {
        key: value for key, value in request.context.items() if normalize_column_name(key) not in ranker_keys
    }
    items = recommender.recommend(context, max(request.candidate_count, request.top_k), request.exclude_seen)

    # The names are joined afterwards, because a candidate's column would override the ranker's item table.
    item, *name_columns, _ = items.columns
    given_keys = set(map(normalize_column_name, [item, *request.context]))
    missing_inputs = [
        name for name in ranker.encoder.input_columns if normalize_column_name(name) not in given_keys
    ]
    candidates = items.drop(name_columns)
    ranking = ranker.rank(
        dict.fromkeys(missing_inputs) | request.context, candidates, request.top_k, request.weights
    )
    if name_columns:
        ranking = items.drop(SCORE_COLUMN).join(ranking, item, maintain_order="right")
    return len(items), ranking
