"""A runtime's hosts: one in this process, or warm Ray actors for each role."""

from __future__ import annotations

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from retinue.coordinator import ray_start
from retinue.coordinator.host import Definition, Parcel
from retinue.coordinator.link import AsItIs, Link, LocalLink
from retinue.coordinator.remembering import Memories
from retinue.protocol.errors import ConfigError
from retinue.roles.role import Member
from retinue.store import is_redis
from retinue.store.base import Store

MAX_IDLE_ACTORS = 16


class Shipment(NamedTuple):
    digest: str
    parcel: Parcel


class LocalFleet:
    def __init__(self, store: Store) -> None:
        self._link = LocalLink(store)
        self.memories = Memories(store)

    async def prepare(self, definitions: list[Definition]) -> list[Shipment]:
        # The host holds the role for as long as the digest is in use, so its id is not reused.
        digests = [f"{id(role)}/{[id(r.model) for r in routes]}" for role, routes in definitions]
        return [Shipment(d, AsItIs(each)) for d, each in zip(digests, definitions, strict=True)]

    def replicas(self, role: Member[Any]) -> int:
        return 1

    def link(self, role: Member[Any], replica: int) -> Link:
        return self._link

    async def aclose(self) -> None:
        await self._link.aclose()
        await self.memories.aclose()

    def disconnect(self) -> None:
        pass


class RayFleet:
    """An actor outlasts changes to its role: a new definition is loaded beside the old."""

    def __init__(self, store: Store, address: str, on_connect: Callable[[], None]) -> None:
        self.memories = Memories(store, self._connect)
        self._on_connect = on_connect
        self._location = store.location
        self._address = address
        self._connecting: asyncio.Future[bool] | None = None
        self._same_machine = address == ray_start.LOCAL
        self._links: OrderedDict[tuple[str, str, int], Link] = OrderedDict()
        self._classes: WeakKeyDictionary[type, Parcel] = WeakKeyDictionary()
        self._closing: set[asyncio.Task[None]] = set()

    async def prepare(self, definitions: list[Definition]) -> list[Shipment]:
        if self._connecting is None:
            self._ship_all(definitions)  # a mistake is reported without waiting for Ray
        await self._connect()
        return self._ship_all(definitions)

    def replicas(self, role: Member[Any]) -> int:
        return role.placement.replicas

    def link(self, role: Member[Any], replica: int) -> Link:
        from retinue.coordinator.ray_link import RayLink

        placement = role.placement
        key = role.name, repr((placement.cpus, placement.gpus, placement.resources)), replica
        if key not in self._links or self._links[key].is_lost:
            self._check_cluster(role)
            self._retire_idle()
            self._links[key] = RayLink(
                self._location, placement, self._ship_class, same_machine=self._same_machine
            )
        self._links.move_to_end(key)
        return self._links[key]

    async def aclose(self) -> None:
        if self._connecting:
            await asyncio.wait([self._connecting])
        await asyncio.gather(*(link.aclose() for link in self._links.values()), *self._closing)
        await self.memories.aclose()

    def disconnect(self) -> None:
        if self._connecting and self._connecting.done() and not self._connecting.exception():
            ray_start.connection.release()

    async def _connect(self) -> None:
        if self._connecting is None or (self._connecting.done() and self._connecting.exception()):
            self._connecting = asyncio.wrap_future(ray_start.connection.acquire(self._address))
            self._connecting.add_done_callback(lambda _: self._on_connect())
        self._same_machine = await asyncio.shield(self._connecting)

    def _ship_all(self, definitions: list[Definition]) -> list[Shipment]:
        from retinue.coordinator.shipping import Unshippable, ship

        shipments = []
        for definition in definitions:
            parcel = ship(definition, same_machine=self._same_machine)
            if isinstance(parcel, Unshippable):
                role = definition.role
                failed = (
                    t
                    for t in role.tools
                    if isinstance(ship(t, same_machine=self._same_machine), Unshippable)
                )
                culprit = next((f"The tool {getattr(t, 'name', t)} of" for t in failed), "The role")
                raise ConfigError(
                    f"{culprit} {role.name} cannot be sent to a Ray actor ({parcel.reason}). "
                    "Open connections, clients and locks in the role's deps=, and use ctx.deps."
                )
            shipments.append(Shipment(parcel.digest, parcel))
        return shipments

    def _ship_class(self, kind: type) -> Parcel:
        from retinue.coordinator.shipping import ship

        if kind not in self._classes:
            self._classes[kind] = ship(kind, same_machine=self._same_machine)
        return self._classes[kind]

    def _check_cluster(self, role: Member[Any]) -> None:
        import ray

        if not ray.is_initialized():
            raise ConfigError("Ray has been shut down under this runtime. Make a new Runtime.")
        if self._same_machine:  # a cluster may grow to meet a request, but one machine cannot
            placement, total = role.placement, ray.cluster_resources()
            for name, amount in {
                "CPU": placement.cpus,
                "GPU": placement.gpus,
                **placement.resources,
            }.items():
                if amount * placement.replicas > total.get(name, 0):
                    raise ConfigError(
                        f"{role.name} asks for {amount * placement.replicas:g} {name}, and this "
                        f"machine has {total.get(name, 0):g}."
                    )
        elif not is_redis(self._location) and _count_nodes() > 1:
            raise ConfigError(
                "This Ray cluster has several nodes, and a SQLite store is a file on only one of "
                "them. Use a Redis that every node can reach: store='redis://HOST:6379'."
            )

    def _retire_idle(self) -> None:
        idle = [key for key, link in self._links.items() if not link.is_in_use]
        # An idle actor that holds resources could keep the new one from being placed.
        holding = [key for key in idle if key[1] != repr((0, 0, {}))]
        for key in {*idle[:-MAX_IDLE_ACTORS], *holding}:
            closing = asyncio.create_task(self._links.pop(key).aclose())
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)


def _count_nodes() -> int:
    import ray

    return sum(node["Alive"] for node in ray.nodes())  # type: ignore[no-untyped-call]


Fleet = LocalFleet | RayFleet
