"""The handlers of the POST routes. They run in thread pools. Each docstring is a description in OpenAPI."""

from collections.abc import Sequence
from typing import NamedTuple

import polars as pl

from lit_ctr.scoring.column_mixing import list_model_columns
from lit_ctr.server.limits import RequestBudget
from lit_ctr.server.live_calibration import CalibrationSampler
from lit_ctr.server.messages import (
    ExplainRequest,
    ObserveResponse,
    RankRequest,
    RecommendRequest,
    RowsRequest,
    Table,
    TableUpdateResponse,
)
from lit_ctr.server.monitoring import ServerMetrics
from lit_ctr.server.recommendation import recommend_and_rank
from lit_ctr.server.service import ScoringService


class HandlerResult(NamedTuple):
    row_count: int
    """The number of rows in the request."""
    content: str
    """The JSON response."""


class RequestHandlers:
    """Maps request bodies to calls of `service`, and records their results in `metrics`."""

    def __init__(self, service: ScoringService, metrics: ServerMetrics) -> None:
        self._service, self._metrics = service, metrics
        self._calibration_sampler = CalibrationSampler()

    def predict_rows(self, body: bytes) -> HandlerResult:
        """Score `rows`, and return one array per output, in input order."""
        predictor = self._service.predictor
        row_count, rows = self._parse_rows(body)
        output_names = predictor.encoder.outputs
        # Shape (outputs, 1, rows): a one-row frame of list columns, which polars serializes as one object.
        columns = predictor.predict(rows).reshape(1, -1, len(output_names)).transpose(2, 0, 1)
        for name, (scores,) in zip(output_names, columns, strict=True):
            self._metrics.record_scores("predict", name, scores)
        content = pl.DataFrame(dict(zip(output_names, columns, strict=True))).write_ndjson()
        return HandlerResult(row_count, content)

    def rank_candidates(self, body: bytes) -> HandlerResult:
        """Score `candidates` in their `context`, and return them sorted by descending score."""
        predictor, budget = self._service.predictor, self._create_budget(body)
        output_names = predictor.encoder.outputs
        request = RankRequest.model_validate(budget.parse_body())
        row_count = budget.check_table("candidates", request.candidates)
        budget.check_ranking(row_count, request.top_k, len(output_names))
        budget.check_table("context", [request.context])
        ranking = predictor.rank(**vars(request))
        return HandlerResult(row_count, self._serialize_ranking("rank", ranking, output_names))

    def recommend_items(self, body: bytes) -> HandlerResult:
        """Retrieve items for `context`, rank them with the served model, and return the best."""
        recommender, ranker, budget = (
            self._service.recommender,
            self._service.ranker,
            self._create_budget(body),
        )
        assert recommender is not None
        request = RecommendRequest.model_validate(budget.parse_body())
        budget.check_table("context", [request.context])
        row_count, ranking = recommend_and_rank(recommender, ranker, request)
        output_names = ranker.encoder.outputs if ranker else ()
        return HandlerResult(row_count, self._serialize_ranking("recommend", ranking, output_names))

    def explain_rows(self, body: bytes) -> HandlerResult:
        """Return what each input column adds to the logit of each of `rows`, as Shapley values."""
        predictor, budget = self._service.predictor, self._create_budget(body)
        request = ExplainRequest.model_validate(budget.parse_body())
        row_count = budget.check_table("rows", request.rows)
        budget.check_explanation(row_count, list_model_columns(predictor.encoder))
        contributions = predictor.predict_contributions(request.rows, request.label)
        return HandlerResult(row_count, f'{{"contributions":{contributions.write_json()}}}')

    def observe_rows(self, body: bytes) -> HandlerResult:
        """Ingest labeled `rows`. Once they are durable, return their counts by effect. Retries are safe."""
        row_count, rows = self._parse_rows(body, is_update=True)
        ranker, sample = self._service.ranker, None
        if ranker and ranker.online_state.accepts_events:  # A retriever's new rows are only the positives.
            sample = self._calibration_sampler.score_sample(ranker, rows, row_count)
        result = self._service.observe(rows)
        self._metrics.record_observed_rows(result)
        if sample:
            self._metrics.record_calibration(sample, result.is_new)
        counts = {name: getattr(result, name) for name in ObserveResponse.model_fields}
        return HandlerResult(row_count, ObserveResponse(**counts).model_dump_json())

    def update_table(self, body: bytes, key: str) -> HandlerResult:
        """Upsert `rows` into the feature table `key`. Once they are durable, return their count."""
        row_count, rows = self._parse_rows(body, is_update=True)
        self._service.update_table(key, rows)
        return HandlerResult(row_count, TableUpdateResponse(rows=row_count).model_dump_json())

    def _serialize_ranking(self, route: str, ranking: pl.DataFrame, output_names: Sequence[str]) -> str:
        """Record the predictions of `ranking`, and return the JSON response."""
        for name in output_names:
            self._metrics.record_scores(route, name, ranking.get_column(name).to_numpy())
        return f'{{"candidates":{ranking.write_json()}}}'

    def _parse_rows(self, body: bytes, is_update: bool = False) -> tuple[int, Table]:
        budget = self._create_budget(body, is_update)
        rows = RowsRequest.model_validate(budget.parse_body()).rows
        return budget.check_table("rows", rows), rows

    def _create_budget(self, body: bytes, is_update: bool = False) -> RequestBudget:
        encoders = [model.encoder for model in self._service.models]
        column_count = sum(len(encoder.input_columns) + len(encoder.optional_columns) for encoder in encoders)
        features = (feature for encoder in encoders for feature in encoder.feature_spec.features)
        separators = [getattr(feature, "separator", None) for feature in features]
        return RequestBudget(body, column_count, set(filter(None, separators)), is_update)
