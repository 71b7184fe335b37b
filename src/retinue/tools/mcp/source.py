"""The tools of an MCP server, through the official SDK."""

from __future__ import annotations

import asyncio
import base64
import importlib.util
import os
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from retinue.files.file import File, from_response
from retinue.protocol.errors import ConfigError, ToolError, describe
from retinue.tools.contract import distinct_names, introduced
from retinue.tools.failures import ToolFailure, as_failure
from retinue.tools.mcp.auth import AuthFunction, McpAuth
from retinue.tools.results import BINARY, Result, of_type, placeholder
from retinue.tools.signature import JsonSignature
from retinue.tools.source import (
    Connection,
    Selection,
    SourceOptions,
    ToolSource,
    expand,
    expand_headers,
    hide,
    text_mapping,
)
from retinue.tools.tool import Effect, Tool, ToolOptions
from retinue.util.checks import require_amount
from retinue.util.files import load_json

if TYPE_CHECKING:
    from mcp import Client, types


class McpTools(ToolSource):
    """The tools of an MCP server: a URL, or a command (a list of words) that starts one.

    The URL, `headers` and `env` may hold `${VARIABLES}`. `only` names the tools to offer.
    `options` changes contracts, by tool name or for all with "*". `auth` is a function that
    returns an access token, or one of the SDK's OAuth providers. Each actor calls it for itself.
    """

    complete = False
    _auth: AuthFunction | None = None

    def __init__(
        self,
        server: str | Sequence[str | os.PathLike[str]],
        *,
        headers: Mapping[str, str] | None = None,
        env: Mapping[str, str] | None = None,
        only: Sequence[str] | None = None,
        options: Mapping[str, SourceOptions] | None = None,
        connect_timeout: float = 30,
        auth: AuthFunction | None = None,
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError("McpTools needs an extra: pip install 'retinue[mcp]'")
        is_url = isinstance(server, str) and server.startswith(("http://", "https://", "${"))
        if not is_url and not (isinstance(server, list | tuple) and server):
            raise ConfigError('McpTools takes a URL, or a command such as ["python", "server.py"].')
        if env if is_url else headers:
            raise ConfigError("McpTools takes headers with a URL, and env with a command.")
        if auth is not None and not (is_url and callable(auth)):
            raise ConfigError(
                "auth goes with a URL, and is a function that returns a token or a provider, so "
                "that no secret travels with the role: auth=lambda: ClientCredentialsAuth(...)."
            )
        require_amount("connect_timeout", connect_timeout, zero=False)
        self._server = server if isinstance(server, str) else tuple(map(str, server))
        self._headers = text_mapping("headers", headers)
        self._env = text_mapping("env", env)
        self._selection = Selection(only, options or {})
        self._connect_timeout = connect_timeout
        if auth:  # otherwise a definition pickles as it always has
            self._auth = auth

    def __repr__(self) -> str:
        # A key may sit in a URL's path or in a command's arguments.
        if isinstance(self._server, str):
            return f"McpTools({urlsplit(self._server).netloc.rpartition('@')[2] or 'URL'})"
        return f"McpTools({self._server[0]})"

    def declared(self) -> tuple[Tool, ...]:
        """Always empty, because a server's tools are known only after connecting."""
        return ()

    async def connect(self) -> Connection:
        """Connects to the server, or raises `ConfigError`. Retinue does this itself in a run."""
        server = _Server(self)
        try:
            await server.open()
        except BaseException as error:
            await server.aclose()
            if isinstance(error, Exception):
                raise ConfigError(f"{self!r}: {server.hide(describe(error))}") from None
            raise
        return server

    def _hide(self, value: Any, *, is_result: bool = False) -> Any:
        templates = [str(self._server), *self._headers.values(), *self._env.values()]
        return hide(value, templates, is_result=is_result)

    @asynccontextmanager
    async def _client(self, auth: McpAuth) -> AsyncIterator[Client]:
        import httpx2
        from mcp import Client, StdioServerParameters
        from mcp.client.stdio import stdio_client
        from mcp.client.streamable_http import streamable_http_client

        async with AsyncExitStack() as stack:
            if isinstance(self._server, str):
                headers = expand_headers(self._headers)
                http = httpx2.AsyncClient(
                    headers=headers, timeout=None, **await auth.client_options()
                )
                transport = streamable_http_client(
                    expand(self._server),
                    http_client=await stack.enter_async_context(http),
                    keep_open_on_network_error=True,
                )
            else:
                command, *args = self._server
                env = {name: expand(value) for name, value in self._env.items()}
                parameters = StdioServerParameters(command=command, args=args, env=env)
                # A notebook's stderr is no real file, so a child process cannot write to it.
                transport = stdio_client(parameters, errlog=sys.__stderr__ or sys.stderr)
            # Results are checked by the tool's own contract, so that failure rules apply.
            yield await stack.enter_async_context(Client(transport, validate_tool_results=False))


class _Session:
    """A client held by a task of its own, because the SDK must close it where it was opened."""

    def __init__(self, source: McpTools, auth: McpAuth) -> None:
        self._client: Client | None = None
        self._problem = "the connection was closed"
        self._settled = asyncio.Event()
        self.task = asyncio.create_task(self._hold(source, auth))
        self.task.add_done_callback(lambda _: self._settled.set())
        self._ending = asyncio.Event()

    @property
    def is_over(self) -> bool:
        return self._ending.is_set() or self.task.done()

    async def client(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise ToolFailure(self._problem, code="unreachable", retryable=True)
        return self._client

    def end(self) -> None:
        if self._client is None and not self.is_over:
            self.task.cancel()
        self._ending.set()

    async def _hold(self, source: McpTools, auth: McpAuth) -> None:
        try:
            async with (
                asyncio.timeout(source._connect_timeout) as limit,
                source._client(auth) as client,
            ):
                limit.reschedule(None)
                self._client = client
                self._settled.set()
                await self._ending.wait()
        except TimeoutError:
            self._problem = f"the server did not answer within {source._connect_timeout:g} s"
        except Exception as error:
            self._problem = auth.hide(source._hide(f"cannot connect: {describe(error)}"))
            if auth.is_missing:
                self._problem += (
                    ". The server wants a token: pass auth=, or an Authorization header"
                )


class _Server:
    def __init__(self, source: McpTools) -> None:
        self._source = source
        self._auth = McpAuth(source._auth)
        self._sessions = [_Session(source, self._auth)]
        self._tools: tuple[Tool, ...] = ()
        self._closed = False

    def tools(self) -> tuple[Tool, ...]:
        return self._tools

    def hide(self, value: Any, *, is_result: bool = False) -> Any:
        return self._auth.hide(self._source._hide(value, is_result=is_result))

    async def open(self) -> None:
        client = await self._sessions[-1].client()
        async with asyncio.timeout(self._source._connect_timeout):
            page = await client.list_tools()
            listed = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                listed += page.tools
        selection = self._source._selection
        selection.require_known([each.name for each in listed])
        listed = [each for each in listed if selection.offers(each.name)]
        unnamed = (each.name for each in listed if "name" not in selection.applied(each.name, {}))
        names = distinct_names({name: name for name in unnamed})
        self._tools = tuple(self._tool(each, names.get(each.name, "")) for each in listed)

    async def aclose(self) -> None:
        self._closed = True
        for session in self._sessions:
            session.end()
        await asyncio.wait([session.task for session in self._sessions])

    def _tool(self, listed: types.Tool, name: str) -> Tool:
        # The protocol's defaults: a tool changes things, and is not safe to repeat.
        hints = listed.annotations
        effect = Effect(repeatable=bool(hints and hints.idempotent_hint))
        declared: ToolOptions = {
            "name": name,
            "description": introduced(listed.name, listed.description or ""),
            "effect": None if hints and hints.read_only_hint else effect,
        }
        own = self._source._selection.output(listed.name)
        output = (listed.output_schema or {}) if own is None else own
        # Some servers write null for `properties` or `required` when there are none.
        inputs = {key: each for key, each in listed.input_schema.items() if each is not None}
        return Tool(
            partial(self._call, listed.name),
            JsonSignature(inputs, output, may_stray=own is None),
            **self._source._selection.applied(listed.name, declared),
        )

    def _session(self) -> _Session:
        if self._closed:
            raise ToolError("the connection was closed", code="unreachable")
        if self._sessions[-1].is_over:
            ending = [each for each in self._sessions if not each.task.done()]
            self._sessions = [*ending, _Session(self._source, self._auth)]
        return self._sessions[-1]

    async def _call(self, name: str, /, **arguments: Any) -> Any:
        from mcp.client.oauth import OAuthError, OAuthUnavailableError
        from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
        from mcp.types import INVALID_PARAMS

        session = self._session()
        client = await session.client()
        try:
            result = await client.call_tool(name, arguments)
        except OAuthError as error:  # the server did not let the call in, so it had no effect
            is_down = isinstance(error, OAuthUnavailableError)
            code = "unreachable" if is_down else "http_401"
            raise ToolFailure(self.hide(describe(error)), code=code, retryable=is_down) from None
        except MCPError as error:
            code, in_doubt = "error", error.code != INVALID_PARAMS
            if isinstance(error, SessionNotFoundError):
                code, in_doubt = "unreachable", False
                session.end()
            elif isinstance(error, ConnectionClosedError):
                code = as_failure(error).code
                in_doubt = code != "unreachable"
                # Over HTTP only this request was lost, and others may be under way.
                if not isinstance(self._source._server, str):
                    session.end()
            retryable = in_doubt or code == "unreachable"
            message = self.hide(str(error))
            raise ToolFailure(message, code=code, retryable=retryable, in_doubt=in_doubt) from None
        files = [None if result.is_error else await _file(block) for block in result.content]
        if len(files) == 1 and files[0] and result.structured_content is None:
            return files[0]
        read = [
            Result(str(file)) if file else _read(block, alone=len(files) == 1)
            for block, file in zip(result.content, files, strict=True)
        ]
        texts = [each.value for each in read]
        if result.is_error:
            failure = as_failure(
                ToolError(self.hide("\n".join(texts)) or "the server reported an error")
            )
            failure.is_deliberate = False  # servers send the text of any exception in this way
            raise failure
        value, beside = result.structured_content, ""
        if value is None:
            value = "\n".join(texts)
        else:
            added = [each.value for each in read if not each.left_out or each.beside]
            beside = "\n".join(text for text in added if not _repeats(text, value))
        value, beside = self.hide([value, beside], is_result=True)
        also = [*filter(None, [beside, *files])] if any(files) else beside
        return Result(value, tuple(what for each in read for what in each.left_out), also)


async def _file(block: Any) -> File | None:
    """The image or the document in a content block, if it can be read."""
    encoded = (
        block.data
        if block.type == "image"
        else getattr(getattr(block, "resource", None), "blob", None)
    )
    try:
        return (
            await asyncio.to_thread(from_response, base64.b64decode(encoded)) if encoded else None
        )
    except ValueError:
        return None


def _read(block: Any, *, alone: bool) -> Result:
    """A content block as text. `beside` is the address of one that cannot be read."""
    content = getattr(block, "resource", block)
    text, uri = getattr(content, "text", None), str(getattr(content, "uri", ""))
    if isinstance(text, str) and "\0" not in text:
        return Result(f"{uri}:\n{text}" if uri and not alone else text)
    if block.type == "resource_link":
        about = [block.title or block.name, block.mime_type, block.description]
        return Result(f"{uri} ({'; '.join(filter(None, about))})")
    kind = {"image": "an image", "audio": "audio"}.get(block.type, BINARY)
    what = of_type(kind, getattr(content, "mime_type", None))
    return Result(f"{uri} {placeholder(what)}".lstrip(), (what,), uri)


def _repeats(text: str, structured: Any) -> bool:
    """Servers also write structured content as text: whole, unwrapped, or an item to a block."""
    forms = [structured]
    if isinstance(structured, dict) and len(structured) == 1:
        forms += structured.values()
    if isinstance(forms[-1], list):
        forms += forms[-1]
    try:
        return not text.strip() or text in forms or load_json(text) in forms
    except (ValueError, RecursionError):
        return False
