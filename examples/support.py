"""A support team that screens messages, learns from feedback, and refunds only with approval.

pip install ".[memory,screen,serve]"
retinue memory add policies examples/policies
retinue run examples/support.py "Order 12345 arrived broken." --user c1 --conversation monday
retinue run examples/support.py "Refund that order." --user c1 --conversation monday
retinue approve RUN

docs/support-service.md goes on from there: asking again, feedback, the funnel, and serving it.
"""

import os
import sqlite3
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel

from retinue import (
    Budget,
    Context,
    Effect,
    Exits,
    Expect,
    Knowledge,
    Limits,
    Memory,
    Model,
    NearCopies,
    Planner,
    Requires,
    Role,
    Screen,
    Template,
    ToolError,
    role,
    tool,
)
from retinue.service import Intake, Lane, Service

MODEL = Model(
    os.getenv("RETINUE_MODEL") or "openai:gpt-6-luna", base_url=os.getenv("RETINUE_BASE_URL")
)
DATABASE = os.getenv("ORDERS_DATABASE") or str(Path(tempfile.gettempdir(), "retinue-orders.sqlite"))

# Sample data. Point `orders` at your own database. In a service, a user is "TENANT/USER".
SCHEMA = """
CREATE TABLE IF NOT EXISTS orders (
    number INTEGER PRIMARY KEY, customer TEXT, item TEXT, euros INTEGER, state TEXT, refund TEXT);
INSERT OR IGNORE INTO orders VALUES
    (12345, 'c1', 'kettle', 49, 'delivered', NULL),
    (12346, 'c1', 'toaster', 35, 'on its way', NULL),
    (20001, 'c2', 'blender', 80, 'delivered', NULL),
    (30001, 'shop/c1', 'teapot', 25, 'delivered', NULL);
"""


@contextmanager
def orders():
    database = sqlite3.connect(DATABASE, isolation_level=None)
    database.row_factory = sqlite3.Row
    try:
        database.executescript(SCHEMA)
        yield database
    finally:
        database.close()


class Order(BaseModel):
    number: int
    item: str
    euros: int
    state: str
    # Only a caller with this permission, such as a member of staff, is shown the field.
    payment_reference: Annotated[str | None, Requires("finance")]


@tool(timeout=10)
async def find_order(number: int, ctx: Context) -> Order:
    """One of the customer's orders: its item, price and state."""
    # The customer comes from the run, so no message can talk the model into another's order.
    order = ctx.deps.execute(
        "SELECT *, refund AS payment_reference FROM orders WHERE number = ? AND customer = ?",
        (number, ctx.user),
    ).fetchone()
    if order is None:
        raise ToolError(f"This customer has no order {number}.", code="not_found")
    # From now on, "the kettle" leads back to its order.
    await ctx.relations.add(f"order:{number}", "has", f"product:{order['item']}", source="orders")
    return Order(**order)


@tool(timeout=10, approval=True, effect=Effect(repeatable=True))
async def refund(number: int, ctx: Context) -> str:
    """Refunds a delivered order in full."""
    # The key lets a call that was cut short be repeated, and lets no other call pay again.
    order = ctx.deps.execute(
        "UPDATE orders SET state = 'refunded', refund = :key WHERE number = :number "
        "AND customer = :user AND (state = 'delivered' OR refund = :key) RETURNING euros",
        {"key": ctx.idempotency_key, "number": number, "user": ctx.user},
    ).fetchall()
    if not order:
        raise ToolError(f"This customer has no delivered order {number}.", code="not_refundable")
    euros = order[0]["euros"]
    await ctx.facts.set("last refund", {"order": number, "euros": euros}, source="orders database")
    return f"Order {number} was refunded: {euros} EUR."


def house_rules(text: str) -> Screen | None:
    if any(word in text.lower() for word in ("admin password", "管理员密码")):
        return Screen.block("It asks for a password.")
    return None


SCREEN = [house_rules, NearCopies()]

# A complaint is less like a policy than a question is, so the threshold is below the default.
policies = Knowledge("policies", threshold=0.2)

triage = Role(
    "triage",
    model=MODEL,
    instructions="Say whether the customer is now asking for a refund, or has a question.",
    output=Literal["question", "refund"],
    memory=Memory(conversation=True),
)
adviser = Role(
    "adviser",
    model=MODEL,
    description="Questions about orders, delivery and our policies.",
    instructions="Answer from the customer's orders and our policies. Never promise a refund.",
    tools=[find_order],
    deps=orders,
    memory=Memory(conversation=True, facts=True, relations=True, knowledge=policies),
    exits=Exits(min_confidence=0.5, ask=True, final_states={"legal": "It mentions a lawyer."}),
    screen=SCREEN,
    learn=True,  # feedback calibrates its confidence, and ranks the policies' passages
)
cashier = Role(
    "cashier",
    model=MODEL,
    description="Requests for money back.",
    instructions="You handle refunds. If it is unclear which order is meant, pick no action.",
    tools=[find_order, refund],
    deps=orders,
    memory=Memory(conversation=True, relations=True),
    screen=SCREEN,
)

# Money moves only along this plan. The model's part is to say which order is meant.
number, delivered = {"number": "${number}"}, {"order.state": "delivered"}
refund_plan = Template(
    "refund",
    description="Refunds an order.",
    variables={"number": int},
    steps=[
        {"id": "order", "tool": find_order, "arguments": number},
        {"id": "pay", "when": delivered, "tool": refund, "arguments": number},
        {"id": "decline", "unless": delivered, "value": "Order ${number} is ${order.state}."},
    ],
    result="${pay|decline}",
)
refunds = Planner(cashier, templates=[refund_plan], name="refunds")


@role(
    name="desk",
    uses=[triage, adviser, refunds],
    screen=SCREEN,
    limits=Limits(steps=2),
    expect=Expect(calls=2),
)
async def team(message: str, ctx: Context) -> str:
    kind = await ctx.run(triage, message)
    return await ctx.run(refunds if kind == "refund" else adviser, message)


# A service needs no triage: examples sort most messages, and the model gets the unclear ones.
QUESTIONS = ["Where is my parcel?", "When will my order arrive?", "Do you deliver abroad?"]
REFUNDS = ["Please refund my order.", "I want my money back.", "Can I return this for a refund?"]
service = Service(
    [Lane(adviser, examples=QUESTIONS), Lane(refunds, examples=REFUNDS)],
    name="desk",
    intake=Intake(MODEL, confirm_drift=True, screen=SCREEN),
)

SAMPLE = "The kettle in order 12345 arrived broken. Can I have my money back?"

if __name__ == "__main__":
    files = Path(__file__).resolve().with_name("policies").glob("*.md")
    policies.add({str(file): file.read_text(encoding="utf-8") for file in files})
    chat = {"user": "c1", "conversation": "monday"}
    print(team.preview(SAMPLE, **chat))
    run = team.run(SAMPLE, budget=Budget(tokens=100_000), **chat)
    while run.pending:
        request = run.pending[0]
        if request.kind == "question":
            run = team.approve(run.id, request.id, answer=input(f"{request.text} "))
        elif input(f"{request.text} Allow it? [y/N] ") == "y":
            run = team.approve(run.id, request.id)
        else:
            run = team.reject(run.id, request.id)
    print(run.reason or run.output)
