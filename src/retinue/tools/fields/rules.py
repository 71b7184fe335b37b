"""Where in a value the restricted fields are. Annotations and paths both become this graph."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field


@dataclass(eq=False, repr=False)
class Rule:
    """What holds for one value. A list is looked through, so its rule is that of its items too."""

    requires: tuple[str, ...] = ()
    named: dict[str, list[Rule]] = field(default_factory=dict)
    """For its fields, under every spelling of their names."""
    others: list[Rule] = field(default_factory=list)
    """For each key that is not in `named`."""
    also: list[Rule] = field(default_factory=list)
    """For the same value, as the options of a union are."""
    requires_if_opaque: tuple[str, ...] = ()
    """A path expects fields here, so prose or a file may hold what the path would hide."""
    is_wildcard: bool = False
    """The path comes here by a wildcard, so the value may have nothing to do with it."""

    def links(self) -> list[list[Rule]]:
        return [*self.named.values(), self.others, self.also]


def reachable(rules: Iterable[Rule]) -> Iterator[Rule]:
    waiting, seen = list(rules), set()
    while waiting:
        if (rule := waiting.pop()) not in seen:
            seen.add(rule)
            yield rule
            waiting += [each for link in rule.links() for each in link]


def at_any_depth(rules: Iterable[Rule]) -> Rule:
    rule = Rule(also=list(rules))
    rule.others += [rule] if rule.also else []
    return rule


def permissions_in(rules: Iterable[Rule]) -> tuple[str, ...]:
    return tuple(sorted({name for rule in reachable(rules) for name in rule.requires}))


def hidden_names(rules: Iterable[Rule], held: Set[str]) -> set[str]:
    """Those of the fields, at any depth, that are hidden or whose values all are."""
    return {
        name
        for rule in reachable(rules)
        for name, link in rule.named.items()
        if not (place := Place(link)).requires | place.child(None).requires <= held
    }


def pruned(root: Rule) -> list[Rule]:
    """The rule without the branches that restrict nothing, or no rule at all."""
    rules = list(reachable([root]))
    parents = defaultdict(list)
    for rule in rules:
        for child in (each for link in rule.links() for each in link):
            parents[child].append(rule)
    waiting, needed = [rule for rule in rules if rule.requires], set()
    while waiting:
        if (rule := waiting.pop()) not in needed:
            needed.add(rule)
            waiting += parents[rule]
    for link in (link for rule in needed for link in rule.links()):
        link[:] = [each for each in link if each in needed]
    return [root] if needed else []


class Place:
    """All the rules that apply at one place in a value. It is false if none applies further in."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        waiting, found = list(rules), set()
        while waiting:
            if (rule := waiting.pop()) not in found:
                found.add(rule)
                waiting += rule.also
        self.requires = frozenset(name for rule in found for name in rule.requires)
        self.guards = [rule for rule in found if rule.requires_if_opaque]
        self.rules = frozenset(r for r in found if r.named or r.others or r.requires_if_opaque)
        """All that is needed to make this place again, for a value that is shown."""
        self._names = {name for rule in self.rules for name in rule.named}
        self._children: dict[str | None, Place] = {}

    def __bool__(self) -> bool:
        return bool(self.rules)

    def child(self, key: str | None) -> Place:
        """The place of a field. None stands for any key that no rule names."""
        key = key if key in self._names else None
        if key not in self._children:
            links = (r.others if key is None else r.named.get(key, r.others) for r in self.rules)
            self._children[key] = Place(each for link in links for each in link)
        return self._children[key]
