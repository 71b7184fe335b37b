"""A role's screen, behind a service."""

from fastapi.testclient import TestClient

from retinue import Role
from retinue.service import Service
from tests.screening.support import agreeable, by_word
from tests.service.support import ANN, BOB, CLIENTS, HERE, ended, run


def test_a_client_cannot_approve_its_own_task(tmp_path):
    clerk = Role("clerk", model=agreeable(), screen=[by_word])
    app = Service(clerk, clients=CLIENTS, grace=0).app(None, tmp_path)
    with TestClient(app, HERE, client=("127.0.0.1", 50000)) as http:
        assert run(http, "BLOCK", BOB)["cause"] == "blocked"
        held = run(http, "ASK", BOB)
        assert held["pending"][0]["kind"] == "screen"
        path = f"/runs/{held['id']}/approve"
        assert http.post(path, json={"answer": "yes"}, headers=BOB).status_code == 403
        assert not clerk.model.prompts
        assert http.post(path, json={}, headers=ANN).is_success
        assert ended(http, held["id"], BOB)["output"] == "Done"
