"""The runs in `tests/fixtures/format-1`. Their teams must stay as they were when it was made."""

from pydantic import BaseModel

from retinue import (
    Account,
    Budget,
    Effect,
    FanOut,
    Limits,
    Model,
    Pipeline,
    Price,
    Role,
    Runtime,
    tool,
)

ACCOUNT = Account("tenant", 5)
LEASES = ["First lease.", "Second lease."]
SETTINGS = {"tool_rounds": 1, "output_tokens": 50}


class Finding(BaseModel):
    risk: str


@tool(approval=True, effect=Effect())
def file_claim(text: str) -> str:
    """Files a claim."""
    return "Filed."


def teams(url):
    model = Model("stand-in", base_url=url, price=Price(input=1, output=2))
    reader = Role("reader", model=model, output=Finding, limits=Limits(output_tokens=100))
    read = FanOut(reader, width="full")
    return {
        "completed": read,
        "waiting": Pipeline(read, Role("clerk", model=model, tools=[file_claim])),
        "over_budget": Pipeline(read, Role("writer", model=model)),
    }


def fill(store, provider):
    """Each run is named after the status that it ends with."""
    provider.reset(**SETTINGS)
    with Runtime(ray=None, store=store) as runtime:
        for name, team in teams(provider.url).items():
            usd = 0.005 if name == "over_budget" else 1
            budget = Budget(usd=usd, partial=True, account=ACCOUNT)
            run = team.run(LEASES, run_id=name, budget=budget, runtime=runtime)
            assert run.status == name, run
