"""A proxy in front of Redis that lets commands run and then loses their replies."""

import random
import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

from scripts.services import HOST


class LossyProxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self, redis_port, rate, seed):
        super().__init__((HOST, 0), _Line)
        self.url = f"redis://{HOST}:{self.server_address[1]}/0"
        self.redis_port = redis_port
        self.rate = rate
        self.dice = random.Random(seed)
        self.lost = 0


class _Line(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client, is_doomed = self.server, self.request, False
        with suppress(OSError), socket.create_connection((HOST, proxy.redis_port)) as redis:
            while True:
                source = select.select([client, redis], [], [])[0][0]
                if not (data := source.recv(2**16)):
                    return
                if source is client:
                    # Every read and write of the store is one call of its script.
                    is_doomed |= b"EVALSHA" in data and proxy.dice.random() < proxy.rate
                    redis.sendall(data)
                elif is_doomed:
                    proxy.lost += 1
                    return
                else:
                    client.sendall(data)


@contextmanager
def lossy_proxy(redis_port, *, rate, seed=0):
    with LossyProxy(redis_port, rate, seed) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
