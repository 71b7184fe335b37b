"""From a query's neighbours to the few passages worth showing."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime

from retinue.memory.knowledge import Knowledge, Passage

CANDIDATES_PER_RESULT = 5
RECENCY_BONUS = 0.1
"""How far a new passage is raised above an old one that is as similar."""


def rank(knowledge: Knowledge, query: str, candidates: Sequence[Passage]) -> list[Passage]:
    """Age changes the order, but never what counts as relevant."""
    now = datetime.now(UTC)

    def score(passage: Passage) -> float:
        age = max((now - passage.added).total_seconds(), 0)
        return passage.similarity * (1 + RECENCY_BONUS * float(0.5 ** (age / knowledge.half_life)))

    relevant = [each for each in candidates if each.similarity >= knowledge.threshold]
    relevant.sort(key=score, reverse=True)
    if knowledge.reranker and relevant:
        scores = list(map(float, knowledge.reranker(query, [each.text for each in relevant])))
        if len(scores) != len(relevant):
            raise ValueError(f"it gave {len(scores)} scores for {len(relevant)} texts")
        relevant = [relevant[n] for n in sorted(range(len(scores)), key=lambda n: -scores[n])]
    return relevant[: knowledge.results]
