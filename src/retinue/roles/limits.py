"""The settings of a role, in small groups."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal

from retinue.protocol.errors import ConfigError
from retinue.util.checks import require, require_amount, require_count, require_name, require_type
from retinue.util.defaults import DefaultInt

GATEWAY_STEPS = 256
"""The steps of a function role that uses a model, unless it is given a number."""


@dataclass(frozen=True)
class Limits:
    """The most that one task of one role may take."""

    steps: int = DefaultInt(8)
    """Model calls. For a function role, calls to teams and tools, and requests to gateways."""
    output_tokens: int = DefaultInt(4096)
    """The cap on each call's output, reasoning included.

    The default rises after an answer that was all reasoning. One that is given never does.
    """
    seconds: float = 600
    """Time spent waiting for budget or for a turn at the model is not counted."""
    _: KW_ONLY
    repairs: int = 2
    """How often an invalid answer is sent back."""
    tools: int = 32
    """A role with more tools is offered the ones most relevant to the task."""
    tool_result_bytes: int = 8000
    """A larger result reaches the model as an excerpt and a reference."""

    def __post_init__(self) -> None:
        require_count("Limits.steps", self.steps)
        require_count("Limits.output_tokens", self.output_tokens)
        require_amount("Limits.seconds", self.seconds, zero=False)
        require_count("Limits.repairs", self.repairs, least=0)
        require_count("Limits.tools", self.tools)
        require_count("Limits.tool_result_bytes", self.tool_result_bytes, least=200)


@dataclass(frozen=True, kw_only=True)
class Exits:
    """When a role gives up before its limits, and hands the task to a person."""

    tool_failures: int = 2
    """The same tool has failed this many times in a row."""
    repeats: int = 3
    """The same call has given the same result this many times."""
    min_confidence: float | None = None
    """The confidence in its answer, from 0 to 1, is lower. A role that learns calibrates it."""
    signal: Literal["stated", "probability"] = "stated"
    """Where the confidence comes from: a number that the model states, or token probabilities."""
    ask: bool = False
    """Below `min_confidence`, it first asks the user one question, and answers again."""
    final_states: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Names, each with its meaning. The model may pick one, or a tool raise it as its code.

    In the funnel, `resolved` and `resolved.NAME` resolve a conversation, `dismissed` and
    `dismissed.NAME` leave it unresolved, and any other state hands it to a person.
    """
    reflect_every: int | None = None
    """After this many tool rounds, the model decides to continue, correct or stop."""

    def __post_init__(self) -> None:
        require_count("Exits.tool_failures", self.tool_failures)
        require_count("Exits.repeats", self.repeats, least=2)
        if self.min_confidence is not None:
            require_amount("Exits.min_confidence", self.min_confidence)
            if self.min_confidence > 1:
                raise ConfigError(f"Exits.min_confidence is at most 1, not {self.min_confidence}.")
        is_known = self.signal in ("stated", "probability")
        require(is_known, "Exits.signal", "'stated' or 'probability'", self.signal)
        require_type("Exits.ask", self.ask, bool)
        if self.min_confidence is None and (self.ask or self.signal != "stated"):
            raise ConfigError("Exits.ask and Exits.signal need a min_confidence.")
        if not isinstance(self.final_states, Mapping):
            raise ConfigError("Exits.final_states maps each state's name to its meaning.")
        for state in self.final_states:
            require_name("A final state", state)
        if self.reflect_every is not None:
            require_count("Exits.reflect_every", self.reflect_every)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """How many Ray actors host a role, and what each asks of the cluster."""

    replicas: int = 1
    """The number of actors."""
    cpus: float = 0
    gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict, hash=False)
    """Custom Ray resources that each actor holds, by name."""

    def __post_init__(self) -> None:
        require_count("Placement.replicas", self.replicas)
        for name, amount in {"cpus": self.cpus, "gpus": self.gpus, **self.resources}.items():
            require_amount(f"Placement's {name}", amount)
