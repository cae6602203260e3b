"""The request and response bodies, which define the OpenAPI schema."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, RootModel, SkipValidation

from lit_ctr.server.limits import MAX_EXPLAINED_ROWS, MAX_ROWS

DEFAULT_CANDIDATE_COUNT = 200
MAX_RETRIEVED_ITEMS = 10_000

# `RequestBudget.check_table` validates a table, because pydantic would copy it, and report every bad row.
Table = Annotated[
    Annotated[list[dict[str, Any]], Field(max_length=MAX_ROWS)]
    | dict[str, Annotated[list[Any], Field(max_length=MAX_ROWS)]],
    SkipValidation,
    Field(description="One object per row, or one array per column."),
]


class RowsRequest(BaseModel, extra="forbid", strict=True):
    rows: Table


class RankRequest(BaseModel, extra="forbid", strict=True):
    context: dict[str, Any] = Field({}, description="The columns that all candidates share.")
    candidates: Table
    top_k: NonNegativeInt | None = Field(None, description="The number of candidates to return.")
    weights: dict[str, float] | None = Field(None, description="Each label's weight in `score`.")


class RecommendRequest(BaseModel, extra="forbid", strict=True):
    context: dict[str, Any] = Field(
        {}, description="The user's id or a `history` of items, and the ranking model's other columns."
    )
    top_k: int = Field(10, ge=0, le=MAX_RETRIEVED_ITEMS, description="The number of items to return.")
    candidate_count: int = Field(
        DEFAULT_CANDIDATE_COUNT,
        ge=0,
        le=MAX_RETRIEVED_ITEMS,
        description="The number of items to retrieve and rank, if it exceeds `top_k`.",
    )
    exclude_seen: bool = Field(True, description="Whether to omit the items of the user's history.")
    weights: dict[str, float] | None = Field(None, description="Each label's weight in `score`.")


class ExplainRequest(BaseModel, extra="forbid", strict=True):
    rows: Table = Field(
        description=f"At most {MAX_EXPLAINED_ROWS:,} rows, as objects or one array per column."
    )
    label: str | None = Field(None, description="The label to explain. By default, the first.")


class PredictResponse(RootModel[dict[str, list[float]]]):
    """One array per output, such as `probability`, in the order of the request's rows."""


class RankedCandidate(BaseModel, extra="allow"):
    """A candidate's own columns, each output of the model, and its score."""

    score: float | None = Field(description="Null if `weights` makes it overflow.")


class RankResponse(BaseModel):
    candidates: list[RankedCandidate]


class ExplainResponse(BaseModel):
    contributions: list[dict[str, float]] = Field(
        description="For each row, the contribution of each input column, and `bias`. They sum to its logit."
    )


class ObserveResponse(BaseModel):
    rows: NonNegativeInt = Field(description="Events that were not observed before.")
    duplicates: NonNegativeInt = Field(description="Rows that repeat an event.")
    amended: NonNegativeInt = Field(description="Rows that changed the labels of an earlier event.")
    skipped: NonNegativeInt = Field(
        description="Rows that were not ingested because of their timestamp, or a retriever's negatives."
    )


class TableUpdateResponse(BaseModel):
    rows: NonNegativeInt


class HealthResponse(BaseModel):
    status: Literal["ok", "degraded"] = Field(description="`degraded` while the event store has an error.")
    current: bool = Field(description="False while the directory has a model that is not served.")
    model_version: str = Field(description="A hash of the served weights. Events do not change it.")
    retriever_version: str | None = Field(
        None,
        description="The same for the retriever, if one is served.",
        exclude_if=lambda value: value is None,
    )
    event_store: str = Field(description="`ok`, or the event store's error. Without the token, just `error`.")
    replication_lag_seconds: float = Field(description="The time since all stored events were last applied.")


class ErrorResponse(BaseModel):
    detail: str
