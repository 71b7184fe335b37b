"""The JSON that clients send and receive. Class names and docstrings appear in OpenAPI."""

from __future__ import annotations

from datetime import datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from retinue.journal.records import Pending
from retinue.service.request_state import Phase, SortedBy
from retinue.service.rollout import Stage

MAX_COMMENT = 4000

Text = Annotated[str, Field(max_length=20_000)]
Name = Annotated[str, Field(min_length=1, max_length=128)]


class _Input(BaseModel):
    """A field that is not ours, such as `caller`, is refused and not ignored."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class LowerBudget(_Input):
    usd: Annotated[float, Field(ge=0, le=1e6)] | None = None
    tokens: Annotated[int, Field(ge=0, le=10**12)] | None = None
    seconds: Annotated[float, Field(gt=0, le=1e9)] | None = None


class EarlierTurn(_Input):
    role: Literal["user", "assistant"]
    content: str


class PreviewRequest(_Input):
    task: Any = Field(description="Any JSON that the team takes.", examples=["Where is my order?"])
    lane: Name | None = Field(None, description="Passes by the rules and the intake.")
    conversation: Name | None = Field(None, description="Its requests run in order.")
    budget: LowerBudget = Field(LowerBudget(), description="It can only lower the server's.")
    history: list[EarlierTurn] = Field([], description="Earlier turns, oldest first.")

    @property
    def turns(self) -> list[dict[str, str]]:
        return [turn.model_dump() for turn in self.history]

    @property
    def limits(self) -> dict[str, Any]:
        return self.budget.model_dump(exclude_none=True)


class RunRequest(PreviewRequest):
    stream: bool = Field(False, description="Adds the models' tokens to the events.")


class Approval(_Input):
    request: Name | None = Field(default=None, description="Its id, if several are pending.")
    answer: Text = ""


class Rejection(_Input):
    request: Name | None = Field(default=None, description="Its id, if several are pending.")
    reason: Text = ""


class DecisionForm(_Input):
    """What a run's page sends. It always names the request that was on the page."""

    request: Name
    choice: Literal["approve", "reject"]
    text: Text = ""


class FeedbackRequest(_Input):
    score: float = Field(ge=0, le=1, description="From 0, bad, to 1, good.")
    about: Name | None = Field(None, description="plan, role:NAME or tool:NAME.")
    comment: str = Field("", max_length=MAX_COMMENT)


class AgainRequest(_Input):
    comment: str = Field(pattern=r"\S", max_length=MAX_COMMENT, description="What was wrong.")
    budget: LowerBudget = Field(LowerBudget(), description="It can only lower the server's.")
    stream: bool = Field(False, description="Adds the models' tokens to the events.")


class SwitchRequest(_Input):
    on: bool


class StageRequest(_Input):
    stage: Stage


class Spent(BaseModel):
    usd: float
    input_tokens: int
    output_tokens: int
    calls: int
    unconfirmed: int


class RunSummary(BaseModel):
    id: str
    status: Phase
    lane: str | None = Field(description="Null until the intake has chosen.")
    sorted_by: SortedBy | None = Field(description="What decided the lane, if the intake chose it.")
    version: str | None = Field(description="That of a rollout, if the new version has the run.")
    conversation: str | None
    accepted: datetime
    seconds: float | None
    cost: Spent = Field(description="The intake's is included.")
    has_report: bool


class RunView(RunSummary):
    cause: str | None
    reason: str | None
    output: Any = Field(description="Null unless the status is completed.")
    pending: list[Pending]
    warnings: list[str]


class FeedbackView(BaseModel):
    id: str
    score: float
    about: str | None


class StageView(BaseModel):
    stage: Stage
    reason: str
    at: datetime | None


class RolloutView(BaseModel):
    lane: str
    version: str
    stage: Stage
    percent: float = Field(description="The share of users that the new version answers.")
    runs: int = Field(description="Those counted in this stage.")
    of: int
    history: list[StageView]


class Health(BaseModel):
    status: str
    leader: bool = Field(description="Whether this process is the one that starts runs.")


class Problem(BaseModel):
    detail: str
