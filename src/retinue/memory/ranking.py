"""From a query's neighbours and its matches by keywords to the few passages worth showing."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from retinue.memory.knowledge import Knowledge, Passage
from retinue.util.defaults import is_default

CANDIDATES_PER_RESULT = 5
RECENCY_BONUS = 0.1
"""How far a new passage is raised above an old one that is as similar."""
UNREAD_WEIGHT = 0.01
"""The similarity to a query that the embedder cannot read only breaks ties."""


def rank(
    knowledge: Knowledge,
    query: str,
    neighbours: Sequence[Passage],
    matches: Sequence[tuple[Passage, float]] = (),
    by_meaning: bool = True,
) -> list[Passage]:
    """Orders by similarity plus keyword score. Age changes the order, but not what is relevant.

    `by_meaning` is false if the embedder cannot read the query, which makes similarity noise.
    """
    now, is_strict = datetime.now(UTC), not is_default(knowledge.threshold)
    keyword_scores = {_identity(passage): score for passage, score in matches}
    candidates = {_identity(each): each for each in [*(p for p, _ in matches), *neighbours]}

    def is_relevant(passage: Passage) -> bool:
        is_similar = passage.similarity >= knowledge.threshold
        is_match = _identity(passage) in keyword_scores
        if is_strict:  # a threshold of 0 asks for the nearest passages, whatever they hold
            return is_similar and (by_meaning or is_match or knowledge.threshold == 0)
        return is_match or (by_meaning and is_similar)

    def score(passage: Passage) -> float:
        age = max((now - passage.added).total_seconds(), 0)
        meaning = passage.similarity * (1 if by_meaning else UNREAD_WEIGHT)
        fused = meaning + keyword_scores.get(_identity(passage), 0)
        return fused * (1 + RECENCY_BONUS * float(0.5 ** (age / knowledge.half_life)))

    relevant = list(filter(is_relevant, candidates.values()))
    relevant.sort(key=score, reverse=True)
    if knowledge.reranker and relevant:
        scores = list(map(float, knowledge.reranker(query, [each.text for each in relevant])))
        if len(scores) != len(relevant):
            raise ValueError(f"it gave {len(scores)} scores for {len(relevant)} texts")
        relevant = [relevant[n] for n in sorted(range(len(scores)), key=lambda n: -scores[n])]
    return relevant[: knowledge.results]


def _identity(passage: Passage) -> tuple[str, str, datetime]:
    return passage.source, passage.text, passage.added
