"""Servers on loopback that stand at the far end of traces and alerts, and a small team."""

import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from retinue import ToolError, role, tool


@dataclass
class Received:
    name: str
    trace: str
    id: str
    parent: str
    kind: int
    start: int
    end: int
    status: int
    message: str
    attributes: dict
    service: str


@dataclass
class Listener:
    url: str = ""
    status: int = 200
    requests: list = field(default_factory=list)

    @property
    def posted(self):
        return [json.loads(body) for _, _, body in self.requests]

    @property
    def spans(self):
        """Decoded by OTLP's own definitions."""
        return [
            Received(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex(),
                span.kind,
                span.start_time_unix_nano,
                span.end_time_unix_nano,
                span.status.code,
                span.status.message,
                _attributes(span),
                _attributes(resource.resource)["service.name"],
            )
            for path, headers, body in self.requests
            if (path, headers["Content-Type"]) == ("/v1/traces", "application/x-protobuf")
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        ]


@contextmanager
def listening():
    listener = Listener()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if listener.status == 200:
                listener.requests.append((self.path, self.headers, body))
            self.send_response(listener.status)
            self.send_header("Content-Length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        listener.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield listener
        finally:
            server.shutdown()


def tree_of(spans, root_parent=""):
    """Nested (name, children), having checked that the spans are one tree of one trace."""
    assert len({span.trace for span in spans}) == 1
    assert len({span.id for span in spans}) == len(spans)
    reached = []

    def below(parent):
        children = [span for span in spans if span.parent == parent]
        reached.extend(children)
        return [(s.name, below(s.id)) for s in sorted(children, key=lambda s: s.start)]

    (root,) = below(root_parent)
    assert len(reached) == len(spans)
    return root


def _attributes(holder):
    return {each.key: _plain(each.value) for each in holder.attributes}


def _plain(value):
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_plain(each) for each in value.array_value.values]
    return getattr(value, kind)


@tool(retries=0)
def lookup(word: str) -> str:
    """Looks a word up."""
    if word == "down":
        raise ToolError("it is down", code="http_503")
    return f"found {word}"


@role(uses=[lookup])
async def clerk(task, ctx):
    return await ctx.call(lookup, task)
