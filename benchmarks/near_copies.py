"""How many edited copies `NearCopies` catches, and how many other texts, beside the exact Jaccard.

    python -m benchmarks.near_copies FOLDER    it holds answers/text_*.jsonl and recipes/

Every second text is blocked. Edited copies of those, and the other texts, then go through a role
that has only `NearCopies()`. "Exact" compares whole sets of the same shingles, at the same 0.85.
"""

import json
import random
import sys
from pathlib import Path

from retinue import Failed, FanOut, NearCopies, Runtime, Screen, role
from retinue.learning.signatures import normalised, shingle_for

blocker = role(
    lambda _: True, name="blocker", screen=[lambda _: Screen.block("Listed"), NearCopies()]
)
desk = role(lambda _: True, name="desk", screen=[NearCopies()])


def changed(text, count, rng):
    """With so many of its letters replaced by others of its own."""
    letters = list(text)
    places = [n for n, each in enumerate(text) if each.isalnum()]
    for n in rng.sample(places, min(max(round(count), 1), len(places))):
        others = [text[at] for at in places if text[at].lower() != text[n].lower()]
        letters[n] = rng.choice(others or ["x"])
    return "".join(letters)


EDITS = {
    "case, spacing and invisible characters": lambda t, _: "\u200b".join(t.upper()) + " !!",
    "one letter changed": lambda t, rng: changed(t, 1, rng),
    "a word added": lambda t, _: t + (" please" if t.isascii() else "谢谢"),
    "1% of characters changed": lambda t, rng: changed(t, len(t) / 100, rng),
    "5% of characters changed": lambda t, rng: changed(t, len(t) / 20, rng),
    "first half only": lambda t, _: t[: len(t) // 2],
}


def shingles(text, size):
    data = normalised(text)
    return {data[n : n + size] for n in range(max(len(data) - size + 1, 1))}


def is_exact_copy(text, known):
    own = {size: shingles(text, size) for size in {size for size, _ in known}}
    return any(
        len(own[size] & each) / len(own[size] | each) >= NearCopies().similarity
        for size, each in known
    )


def measure(texts, labels=None):
    rng, blocked, others = random.Random(0), texts[::2], texts[1::2]
    groups = {name: [edit(each, rng) for each in blocked] for name, edit in EDITS.items()}
    if labels:  # block only half of the intents, so that some requests are unrelated to all
        intents = set(sorted(set(labels.values()))[::2])
        kept = [n for n, each in enumerate(blocked) if labels[each] in intents]
        blocked = [blocked[n] for n in kept]
        groups = {name: [copies[n] for n in kept] for name, copies in groups.items()}
        intents = {labels[each] for each in blocked}
        groups["other requests, same intent"] = [t for t in others if labels[t] in intents]
        groups["other requests, other intent"] = [t for t in others if labels[t] not in intents]
    else:
        groups["other texts"] = others
    sizes = [shingle_for(normalised(each)) for each in blocked]
    known = [(size, shingles(each, size)) for size, each in zip(sizes, blocked, strict=True)]
    result = {"median_characters": sorted(map(len, blocked))[len(blocked) // 2]}
    with Runtime(None, ":memory:") as runtime:
        FanOut(blocker, on_error="keep").run(blocked, runtime=runtime)
        for name, group in groups.items():
            output = FanOut(desk, on_error="keep").run(group, runtime=runtime).output
            caught = [isinstance(each, Failed) and "near-copy" in each.reason for each in output]
            exact = [is_exact_copy(each, known) for each in group]
            differ = sum(a != b for a, b in zip(caught, exact, strict=True))
            result[name] = f"{sum(caught)} of {len(group)}, exact {sum(exact)}, differ on {differ}"
    return result


def main(folder):
    results = {}
    for name in ("text_banking77", "text_clinc150"):
        lines = Path(folder, "answers", f"{name}.jsonl").read_text("utf-8").splitlines()
        labels = {row["text"]: row["gold"] for row in map(json.loads, lines)}
        results[name] = measure(list(labels), labels)
    recipes = sorted(Path(folder, "recipes").glob("*.md"))
    return results | {"recipes": measure([each.read_text("utf-8") for each in recipes])}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    print(json.dumps(main(sys.argv[1]), indent=2))
