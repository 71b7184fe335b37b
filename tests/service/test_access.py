"""Who is let in, and what one tenant can learn of another."""

import pytest
from fastapi.testclient import TestClient

from retinue import Account, Budget, ConfigError, Context, Memory, Role, role, tool
from retinue.coordinator.run import reader_of
from retinue.service import Client, Intake, Lane, Rollout, Service
from retinue.testing import ScriptedModel
from tests.service.support import (
    ANN,
    BOB,
    CLIENTS,
    HERE,
    OPERATOR,
    RIVAL,
    Turnstile,
    accept,
    echo,
    run,
    start,
    status,
)


def routes_of(http):
    paths = http.get("/openapi.json").json()["paths"]
    return [(method, path) for path, methods in paths.items() for method in methods]


def test_every_route_but_health_needs_a_token(serve):
    http = serve(echo, clients=CLIENTS)
    for headers in (None, {"authorization": "Bearer wrong"}, {"authorization": "Basic ?=a"}):
        answers = {p: http.request(m, p, headers=headers).status_code for m, p in routes_of(http)}
        assert answers.pop("/health") == 200
        assert set(answers.values()) == {401}
    assert http.get("/", auth=("", "token-of-acme-ann")).status_code == 200
    assert 'Basic realm="Retinue"' in http.get("/").headers["www-authenticate"]


def test_only_an_operator_has_the_controls(serve):
    http = serve(echo, clients=CLIENTS)
    for path in ("/metrics", "/switches", "/rollouts"):
        assert http.get(path, headers=ANN).status_code == 403
        assert http.get(path, headers=OPERATOR).status_code == 200
    assert http.put("/switches/safe-mode", json={"on": True}, headers=ANN).status_code == 403
    assert http.put("/rollouts/echo", json={"stage": "full"}, headers=ANN).status_code == 403


def test_a_function_can_say_whose_a_token_is(serve, caplog):
    async def identify(token):
        return {"good": Client("acme"), "bad": None}[token]

    http = serve(echo, clients=identify)
    for token, code in [("good", 200), ("bad", 401), ("secret", 503)]:
        assert http.get("/runs", headers={"authorization": f"Bearer {token}"}).status_code == code
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("headers", "without_token", "with_token"),
    [
        ({"host": "localhost:8000"}, 200, 200),
        ({"host": "[::1]:8000"}, 200, 200),
        ({"host": "other.example"}, 400, 400),
        ({"host": "localhost.other.example"}, 400, 400),
        ({"host": "[broken"}, 400, 400),
        ({"host": "API.example:443"}, 400, 200),
        ({"host": "192.0.2.7:8000"}, 400, 200),
        ({"origin": HERE}, 200, 200),
        ({"origin": f"{HERE}:3000"}, 403, 403),
        ({"origin": "null"}, 403, 403),
        ({"origin": "https://app.example"}, 403, 200),
    ],
)
def test_host_and_origin(serve, headers, without_token, with_token):
    assert serve(echo).get("/runs", headers=headers).status_code == without_token
    http = serve(echo, clients=CLIENTS, hosts=["api.example"], origins=["https://app.example"])
    assert http.get("/runs", headers=headers | ANN).status_code == with_token


def test_a_named_origin_passes_a_browsers_preflight(serve):
    http = serve(echo, clients=CLIENTS, origins=["https://app.example"])
    asks = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "authorization, content-type, idempotency-key",
    }
    for origin, code in [("https://app.example", 200), ("https://other.example", 400)]:
        assert http.options("/runs", headers=asks | {"origin": origin}).status_code == code


def test_without_a_token_another_machine_is_refused_whoever_hosts_the_app():
    app = Service(echo).app(None, ":memory:")
    with TestClient(app, HERE, client=("192.0.2.7", 50000)) as http:
        assert http.get("/runs").status_code == 403


def test_an_app_whose_lifespan_was_not_run_says_so():
    response = TestClient(Service(echo).app(None, ":memory:"), HERE).get("/runs")
    assert (response.status_code, "lifespan" in response.text) == (503, True)


@role
async def questioner(task, ctx: Context):
    return await ctx.ask("Which?")


@pytest.mark.parametrize("stranger", [RIVAL, BOB, OPERATOR])
def test_anothers_run_looks_like_none_at_all(serve, stranger):
    http = serve(questioner, clients=CLIENTS)
    id = run(http, "x", ANN, key="k")["id"]
    bodies = {"approve": {"answer": "A"}, "feedback": {"score": 0}, "ask-again": {"comment": "A"}}
    for method, path in routes_of(http):
        if "{id}" in path:
            body = bodies.get(path.rpartition("/")[2])
            theirs, nobodys = (
                http.request(method, path.format(id=each), headers=stranger, json=body)
                for each in (id, "0" * 32)
            )
            assert (theirs.status_code, theirs.text) == (404, nobodys.text)
    assert http.get("/runs", headers=stranger).json() == []
    assert id[:12] not in http.get("/", headers=stranger).text
    assert run(http, "x", stranger, key="k")["id"] != id
    assert status(http, id, ANN) == "waiting"


def test_runs_of_another_service_on_the_store_are_hidden(serve):
    id = run(serve(echo, name="one"), "x")["id"]
    assert serve(echo, name="two").get(f"/runs/{id}").status_code == 404


def test_an_end_user_answers_questions_and_the_tenant_approves(serve):
    @tool(approval=True)
    def refund() -> str:
        """Refunds."""
        return "refunded"

    @role(uses=[refund])
    async def clerk(task, ctx: Context):
        return await ctx.ask("Which?") + await ctx.call(refund)

    http = serve(clerk, clients=CLIENTS)
    path = f"/runs/{run(http, 'x', BOB)['id']}"
    assert http.post(f"{path}/approve?wait=30", json={"answer": "7 "}, headers=BOB).is_success
    assert http.post(f"{path}/approve", headers=BOB).status_code == 403
    assert http.get(f"{path}/report", headers=BOB).status_code == 403
    assert http.post(f"{path}/approve?wait=30", headers=ANN).json()["output"] == "7 refunded"
    report = http.get(f"{path}/report", headers=ANN).text
    assert "Answered</span> by bob of acme, through the service" in report
    assert "Approved</span> by ann of acme, through the service" in report


def test_tools_get_the_tokens_identity_and_permissions(serve):
    @tool(permissions=["refunds"])
    def refund(ctx: Context) -> dict:
        """Refunds."""
        return ctx.caller

    @role(uses=[refund])
    async def clerk(task, ctx: Context):
        return await ctx.call(refund)

    http = serve(clerk, clients=CLIENTS)
    identity = {"tenant": "acme", "user": "ann", "permissions": ["refunds"]}
    assert run(http, "x", ANN)["output"] == identity
    assert run(http, "x", BOB)["cause"] == "tool"
    for field in ("caller", "user", "tenant", "permissions", "shared", "run_id"):
        assert start(http, "x", BOB, **{field: identity}).status_code == 422


def test_tenants_with_the_same_names_share_no_memory(serve):
    model = ScriptedModel(lambda prompt: "Noted")
    http = serve(Role("chat", model=model, memory=Memory(conversation=True)), clients=CLIENTS)
    run(http, "The password is plum", ANN, conversation="c")
    for who, remembers in [(RIVAL, False), (BOB, False), (ANN, True)]:
        run(http, "What is it?", who, conversation="c")
        assert ("plum" in repr(model.prompts[-1])) is remembers
    assert len(http.runtime.forget("acme/ann")) == 2
    assert [each["id"] for each in http.get("/runs", headers=ANN).json()] == [
        each["id"] for each in http.get("/runs", headers=BOB).json()
    ]


@pytest.mark.parametrize(
    ("own", "asked", "applied"),
    [
        (Budget(usd=0.5), {"usd": 0.51}, None),
        (Budget(tokens=50_000), {"tokens": 50_001}, None),
        (None, {"usd": 2}, None),
        (Budget(usd=0.5), {"usd": None}, Budget(usd=0.5)),
        (Budget(usd=0.5), {"usd": 0.1, "seconds": 30}, Budget(usd=0.1, seconds=30)),
        (None, {"seconds": 30}, Budget(usd=1, seconds=30)),
    ],
)
def test_a_client_can_only_lower_the_budget(serve, model, own, asked, applied):
    http = serve(Role("writer", model=model), budget=own)
    response = start(http, "x", budget=asked, wait=30)
    assert response.status_code == (202 if applied else 403)
    if applied:
        assert reader_of(http.runtime.load(response.json()["id"])).state.owner.budget == applied


def test_each_tenant_spends_its_own_account(serve, model, provider):
    rich, poor, house = Account("rich", usd=1), Account("poor", usd=0), Account("house", usd=1)
    accounts = dict(zip(CLIENTS, (rich, poor, None), strict=False))
    clients = {token: Client(CLIENTS[token].tenant, account=a) for token, a in accounts.items()}
    lane = Lane(Role("writer", model=model), budget=Budget(usd=0.1))
    http = serve(lane, clients=clients, budget=Budget(account=house))
    views = [run(http, "x", who) for who in (ANN, BOB, RIVAL)]
    assert [each["status"] for each in views] == ["completed", "over_budget", "completed"]
    assert http.runtime.spent(rich) == http.runtime.spent(house) > 0
    assert provider.bill().calls == 2


def test_one_tenant_cannot_fill_the_queue(serve):
    clients = {token: Client(each.tenant, unfinished=2) for token, each in CLIENTS.items()}
    http = serve(Turnstile().team, clients=clients)
    assert [start(http, "x", ANN).status_code for _ in range(3)] == [202, 202, 429]
    accept(http, "x", RIVAL)


@pytest.mark.parametrize(
    ("define", "says"),
    [
        (lambda: Service([]), "needs a team"),
        (lambda: Service([echo, echo]), "Two lanes"),
        (lambda: Service(echo, clients={}), "maps tokens"),
        (lambda: Service(echo, clients={"short": Client("a")}), "at least 16"),
        (lambda: Service(echo, hosts=["api.example"]).app(None), "needs a token"),
        (lambda: Service(echo, hosts=["https://api.example"]), "bare name"),
        (lambda: Service(echo, origins=["*"]), "An origin"),
        (lambda: Service(echo, intake=Intake("openai:gpt-6-luna", hand_over="x")), "no such lane"),
        (lambda: Service(Role("r", model="openai:gpt-6-luna")).app(None), "OPENAI_API_KEY"),
        (lambda: Client("a/b"), "A tenant"),
        (lambda: Client("a", access="own"), "needs a user"),
        (lambda: Client("a", permissions="refunds"), "takes a list"),
        (lambda: Lane(echo, when="("), "no pattern"),
        (lambda: Lane(echo, concurrency=0), "at least 1"),
        (lambda: Rollout(echo, "2"), "shadow_budget"),
        (lambda: Rollout(echo, "2", shadow=0, percent=101), "0 to 100"),
        (lambda: Rollout(echo, "2", shadow=0, thresholds=["luck<1"]), "luck"),
    ],
)
def test_a_mistake_in_a_definition_is_named(define, says):
    with pytest.raises(ConfigError, match=says):
        define()


@pytest.mark.parametrize("asked", [{}, {"seconds": 30}, {"tokens": 1000}])
def test_a_client_cannot_lift_the_default_cap_from_a_paid_tool(serve, asked):
    @tool(price=2)
    def search() -> str:
        """Searches."""
        return "found"

    @role(uses=[search])
    async def finder(task, ctx: Context):
        return await ctx.call(search)

    assert run(serve(finder), "x", budget=asked)["status"] == "over_budget"
