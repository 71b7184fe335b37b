"""Sorts a request by the lanes' example requests, on this machine and with no model call.

The method is kernel ridge regression on the examples' embeddings. Its scores fall to zero away from
the examples, where a softmax would still favour some lane. `benchmarks/intake.py` measures it.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from retinue.memory.knowledge import MULTILINGUAL
from retinue.memory.local_embedder import Vectors, local_embedder
from retinue.protocol.errors import ConfigError
from retinue.service.config import Service, can_be_example, lanes_of
from retinue.util.text import counted

logger = logging.getLogger("retinue")

Array: TypeAlias = np.ndarray[Any, Any]

RIDGE = 0.1
MIN_SIMILARITY = 0.36
MAX_ERRORS = 0.05
"""The share of sure choices that may be wrong when the examples are sorted by one another."""


class Caution(NamedTuple):
    margins: Sequence[float]
    """The leads that the best lane may need, from the lowest. An example scores about 1."""
    quantile: float
    """A request must be nearer to the lane than this share of its examples are to the others."""


USUAL = Caution([n / 40 for n in range(8, 17)], 0.25)
STRICT = Caution([0.4], 0.5)
"""For when some lane has no examples, and so cannot compete for its own requests."""


class Embedder(Protocol):
    def embed(self, texts: Sequence[str]) -> Vectors: ...

    def unread_script(self, text: str) -> str | None: ...


class Sorter:
    """Making one embeds the examples. Both that and `sort` block, so they belong in a thread."""

    def __init__(self, examples: Mapping[str, Sequence[str]], embedder: Embedder) -> None:
        """`examples` has every lane, with or without any."""
        self._embedder = embedder
        self._warned: set[str] = set()
        read = {lane: self._readable(lane, texts) for lane, texts in examples.items()}
        self._lanes = [lane for lane, texts in read.items() if texts]
        if not self._lanes:
            return
        caution = USUAL if all(read.values()) else STRICT
        vectors = self._vectors = self._embed([text for each in read.values() for text in each])
        labels = np.repeat(range(len(self._lanes)), [len(read[lane]) for lane in self._lanes])
        # The last column is for no lane. It scores 0, so that a single lane has a rival too.
        self._members = np.eye(len(self._lanes) + 1, dtype=bool)[labels]
        similarities = vectors @ vectors.T
        inverse = np.linalg.inv(_kernel(similarities) + RIDGE * np.eye(len(labels)))
        self._weights = inverse @ self._members

        np.fill_diagonal(similarities, -1)
        # Each lane's own examples set this, so that a lane with many does not claim more ground.
        nearest = np.where(labels[:, None] == labels, similarities, -1).max(axis=1)
        typical = [np.quantile(nearest[labels == n], caution.quantile) for n in np.unique(labels)]
        self._least_similarity = np.maximum([*typical, np.inf], MIN_SIMILARITY)
        # What each example would score if it were left out, which ridge gives in closed form.
        left_out = self._members - self._weights / np.diag(inverse)[:, None]
        self._margin = _least_margin(*self._choose(left_out, similarities), labels, caution.margins)

    def sort(self, task: Any) -> str | None:
        """The lane, if the examples leave little doubt."""
        if not (self._lanes and can_be_example(task)):
            return None
        if script := self._embedder.unread_script(task):
            if script not in self._warned:
                self._warned.add(script)
                _warn_of(script, "such requests go to the intake's model")
            return None
        similarities = self._embed([task]) @ self._vectors.T
        (best,), (lead,) = self._choose(_kernel(similarities) @ self._weights, similarities)
        return self._lanes[int(best)] if lead >= self._margin else None

    def _choose(self, scores: Array, similarities: Array) -> tuple[Array, Array]:
        """Each row's best lane and its lead, which is 0 if it is far from that lane's examples."""
        best, ranked = scores.argmax(axis=1), np.sort(scores, axis=1)
        nearest = np.where(self._members.T[best], similarities, -1).max(axis=1)
        is_near = nearest >= self._least_similarity[best]
        return best, np.where(is_near, ranked[:, -1] - ranked[:, -2], 0)

    def _readable(self, lane: str, texts: Sequence[str]) -> list[str]:
        scripts = {text: self._embedder.unread_script(text) for text in texts}
        if unread := [script for script in scripts.values() if script]:
            _warn_of(
                unread[0], f"the intake leaves out {counted(len(unread), 'example')} of {lane}"
            )
        return [text for text, script in scripts.items() if not script]

    def _embed(self, texts: Sequence[str]) -> Vectors:
        vectors = self._embedder.embed(texts)
        unit: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return unit


def sorter_of(service: Service) -> Sorter | None:
    """None if no lane has examples, and then no embedder is loaded."""
    examples = {name: lane.examples for name, lane in lanes_of(service).items()}
    if not (service.intake and any(examples.values())):
        return None
    try:
        embedder = local_embedder(service.intake.embedder)
    except ImportError as error:
        raise ConfigError(
            f"A lane's examples need {error.name}. Install it with: pip install 'retinue[memory]'"
        ) from None
    return Sorter(examples, embedder)


def _kernel(similarities: Vectors) -> Vectors:
    """Squaring lets one close example outweigh many that are only somewhat alike."""
    return np.square(np.maximum(similarities, 0))


def _least_margin(best: Array, leads: Array, labels: Array, margins: Sequence[float]) -> float:
    """The lowest that the examples show to be safe, or else the highest."""
    sizes = np.bincount(labels)
    weights = (sizes.mean() / sizes)[labels]  # a small lane's errors count as much as a large one's
    for margin in margins:
        is_sure = leads >= margin
        # One more error is assumed, so that a few lucky examples show nothing.
        if weights[is_sure & (best != labels)].sum() + 1 <= MAX_ERRORS * weights[is_sure].sum():
            return margin
    return margins[-1]


def _warn_of(script: str, result: str) -> None:
    logger.warning(
        "The intake's embedder cannot read %s text, so %s. Give Intake(embedder=) a multilingual "
        "one, such as %s.",
        script,
        result,
        MULTILINGUAL,
    )
