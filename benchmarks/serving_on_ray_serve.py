"""Does the service work when Ray Serve hosts it, with two replicas?

    python -m benchmarks.serving_on_ray_serve

It needs `ray[serve]`, Linux and `unshare`. Each replica opens a gRPC port on every interface,
whatever the HTTP host is, so the check runs in a network that has nothing but loopback.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from retinue import Model, Price, Role, Runtime, role
from retinue.service import Service
from scripts.services import HOST, free_port
from tests.support.cluster import has_only_loopback, in_own_network
from tests.support.provider import Provider, start

REQUESTS = 20


def check(provider: Provider, store: str) -> dict[str, bool]:
    from ray import serve

    model = Model("stand-in", base_url=provider.url, price=Price(input=1, output=2))
    service, port = Service(Role("writer", model=model)), free_port()
    serve.start(http_options={"host": HOST, "port": port})
    try:
        hosted = serve.ingress(lambda: service.app(store=store))()
        deployment = serve.deployment(
            hosted, num_replicas=2, max_ongoing_requests=1000, ray_actor_options={"num_cpus": 0}
        )
        serve.run(deployment.bind(), route_prefix="/desk")
        with httpx.Client(base_url=f"http://{HOST}:{port}/desk", timeout=120) as http:
            return ask(http, provider)
    finally:
        serve.shutdown()


def ask(http: httpx.Client, provider: Provider) -> dict[str, bool]:
    def run(number: int) -> dict:
        body, key = {"task": f"Note {number}"}, {"Idempotency-Key": str(number)}
        return http.post("/runs?wait=60", json=body, headers=key).raise_for_status().json()

    with ThreadPoolExecutor(8) as pool:
        views = list(pool.map(run, [*range(REQUESTS)] * 2))
    path, leaders, until = f"/runs/{views[0]['id']}", set(), time.monotonic() + 20
    while len(leaders) < 2 and time.monotonic() < until:
        leaders.add(http.get("/health").json()["leader"])
    return {
        "Every run completes": all(each["status"] == "completed" for each in views),
        "Each key, sent twice, is billed once": provider.bill().calls == REQUESTS,
        "One replica leads and one follows": leaders == {True, False},
        "Events are streamed": "event: run" in http.get(f"{path}/events").text,
        "The page and a report open": all(http.get(p).is_success for p in ("/", f"{path}/report")),
        "Another Host is refused": http.get("/runs", headers={"Host": "x.example"}).is_client_error,
        "A large body is refused": http.post("/runs", json="x" * 2**21).status_code == 413,
    }


def main() -> int:
    if not has_only_loopback():
        return subprocess.call(in_own_network(sys.executable, "-m", __spec__.name))
    with tempfile.TemporaryDirectory() as store, start() as provider, Runtime(store=store) as first:
        # Serve would start Ray with its defaults. Reading the output raises if this did not.
        _ = role(lambda task: task, name="first").run("x", runtime=first).output
        results = check(provider, store)
    for claim, holds in results.items():
        print(f"{claim}: {'yes' if holds else 'NO'}")
    return not all(results.values())


if __name__ == "__main__":
    sys.exit(main())
