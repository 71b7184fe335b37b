"""Input tokens of a team that passes references, beside teams that share their history.

    python -m benchmarks.references

Four roles speak in a ring, twice round and then the first once more: nine calls in every
framework, with the same replies. Only the reader needs the 100 KB document.
"""

import json

from benchmarks.contenders.environments import run_python
from benchmarks.contenders.ring import DOCUMENT, QUESTION, ROLES, TURNS, remark
from retinue import Budget, Model, Peers, Role, Runtime
from tests.support import provider as stand_in


def retinue_tokens(provider, *, document_is_the_task):
    turns = []
    for turn in range(TURNS - 1):
        to = list(ROLES)[(turn + 1) % len(ROLES)]
        attach = document_is_the_task and to == "reader"
        turns.append({"messages": [{"to": to, "content": remark(turn), "attach_task": attach}]})
    turns.append({"answer": remark(TURNS - 1)})
    provider.reset(replies=[{"content": json.dumps(each)} for each in turns])

    model = Model("stand-in", base_url=provider.url)
    reads = {} if document_is_the_task else {"reader": ["document"]}
    roles = [
        Role(n, model=model, instructions=job, reads=reads.get(n, ())) for n, job in ROLES.items()
    ]
    task = f"{QUESTION}\n\n{DOCUMENT}" if document_is_the_task else QUESTION
    with Runtime(ray=None, store=":memory:") as runtime:
        run = Peers(*roles).run(
            task, shared={"document": DOCUMENT}, budget=Budget(), runtime=runtime
        )
    _ = run.output
    return input_tokens(provider)


def peer_tokens(provider, name):
    provider.reset(replies=[{"content": remark(turn)} for turn in range(TURNS)])
    run_python(name, "-m", "benchmarks.contenders.ring", name, provider.url)
    return input_tokens(provider)


def input_tokens(provider):
    bill = provider.bill()
    if bill.calls != TURNS:
        raise SystemExit(f"The provider saw {bill.calls} calls, not {TURNS}.")
    return bill.input_tokens


def main():
    with stand_in.start() as provider:
        peers = {name: peer_tokens(provider, name) for name in ("autogen", "langgraph")}
        ours = {
            "retinue, the document shared with the reader": retinue_tokens(
                provider, document_is_the_task=False
            ),
            "retinue, the document in the task": retinue_tokens(
                provider, document_is_the_task=True
            ),
        }
    for label, tokens in (peers | ours).items():
        print(
            f"{label}: {tokens:,} input tokens, {tokens / min(peers.values()):.2f} of the best peer"
        )


if __name__ == "__main__":
    main()
