"""A server that says exactly what a test tells it to, and sample conversations."""

import asyncio
import json
from dataclasses import dataclass

from retinue.models.model import Model
from retinue.protocol.chat import Prompt, ToolSpec, UserTurn

HELLO = Prompt("Be brief.", (UserTurn("Hello"),), 100)
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = ToolSpec("get_weather", "Get the current weather in a city.", CITY)


@dataclass
class Received:
    line: str
    headers: dict
    body: dict | None


class Server:
    """Answers each request with the next reply, as raw bytes, and then hangs up."""

    def __init__(self, ssl=None):
        self.ssl, self.replies, self.received, self.tasks = ssl, [], [], []

    async def __aenter__(self):
        self.listener = await asyncio.start_server(self._serve, "127.0.0.1", 0, ssl=self.ssl)
        self.address = f"127.0.0.1:{self.listener.sockets[0].getsockname()[1]}"
        self.url = f"{'https' if self.ssl else 'http'}://{self.address}/v1"
        return self

    async def __aexit__(self, *_):
        self.listener.close()
        for task in self.tasks:
            task.cancel()
        await asyncio.gather(*self.tasks, return_exceptions=True)

    def model(self, name="small", **options):
        return Model(name, base_url=self.url, **options)

    def reply(self, body, status=200, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.replies.append([head(status, {"content-length": len(data)} | (headers or {})), data])

    def stream(self, *events):
        self.replies.append([STREAM_HEAD, *(sse(event) for event in events)])

    async def _serve(self, reader, writer):
        self.tasks.append(asyncio.current_task())
        try:
            line, *fields = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            headers = {k.lower(): v for k, v in (field.split(": ", 1) for field in fields)}
            body = await reader.readexactly(int(headers.get("content-length", 0)))
            self.received.append(Received(line, headers, json.loads(body or "null")))
            for piece in self.replies.pop(0):
                if isinstance(piece, float):
                    await asyncio.sleep(piece)
                elif isinstance(piece, asyncio.Event):
                    await piece.wait()
                else:
                    writer.write(piece)
                    await writer.drain()
        except (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass
        finally:
            writer.close()


def head(status, headers):
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"HTTP/1.1 {status} -\r\nconnection: close\r\n{fields}\r\n".encode()


STREAM_HEAD = head(200, {"content-type": "text/event-stream"})


def sse(event):
    return f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode()


def completion(content="Hi", finish="stop", usage=None, **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish}
    return {"choices": [choice], "usage": usage or {"prompt_tokens": 9, "completion_tokens": 2}}


def chunk(finish=None, usage=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish}], "usage": usage}


def function_call(call_id="c1", arguments='{"city": "Oslo"}', **more):
    function = {"name": "get_weather", "arguments": arguments}
    return {"id": call_id, "type": "function", "function": function, **more}


def message(*content, stop_reason="end_turn", **usage):
    usage = {"input_tokens": 9, "output_tokens": 2} | usage
    return {"content": list(content), "stop_reason": stop_reason, "usage": usage}


def response(*output, status="completed", **more):
    usage = {"input_tokens": 9, "output_tokens": 2}
    return {"output": list(output), "status": status, "error": None, "usage": usage, **more}


def output_text(text, **more):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    return item | {"content": content, **more}
