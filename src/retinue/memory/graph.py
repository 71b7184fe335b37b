"""Neighbours and paths among a user's relations, each of which is followed in both directions."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain, islice, pairwise, product, takewhile
from typing import Any

from retinue.memory.entities import identity
from retinue.memory.relations import Relation, ends
from retinue.util.checks import require, require_count

MAX_DEPTH = 6
MAX_PATHS = 50


def require_up_to(label: str, value: int, most: int) -> None:
    require_count(label, value)
    require(value <= most, label, f"at most {most}", value)


def neighbours(relations: Sequence[Relation], entity: str, depth: int) -> list[Relation]:
    """Those within `depth` steps of the entity, nearest first. Ties keep their order."""
    import networkx

    graph, start = _graph(relations), identity(entity)
    if start not in graph:
        return []
    steps = networkx.single_source_shortest_path_length(graph, start, cutoff=depth - 1)

    def distance(relation: Relation) -> int:
        return min(steps.get(end, depth) for end in ends(relation))

    return sorted((each for each in relations if distance(each) < depth), key=distance)


def paths(
    relations: Sequence[Relation], start: str, end: str, depth: int, limit: int
) -> list[list[Relation]]:
    """The shortest that visit no entity twice."""
    import networkx

    graph, start, end = _graph(relations), identity(start), identity(end)
    if start == end or not (start in graph and end in graph):
        return []
    # It finds one route at a time, so a dense graph's countless others cost nothing.
    routes = networkx.shortest_simple_paths(graph, start, end)
    found = chain.from_iterable(
        product(*(graph.edges[step]["relations"] for step in pairwise(route)))
        for route in takewhile(lambda route: len(route) <= depth + 1, routes)
    )
    try:
        return [list(path) for path in islice(found, limit)]
    except networkx.NetworkXNoPath:
        return []


def _graph(relations: Sequence[Relation]) -> Any:
    """One edge holds all the relations between two entities."""
    import networkx

    graph: Any = networkx.Graph()
    for relation in relations:
        graph.add_edge(*(pair := ends(relation)))
        graph.edges[pair].setdefault("relations", []).append(relation)
    return graph
