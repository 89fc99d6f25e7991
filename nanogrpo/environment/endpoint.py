"""An OpenAI-compatible endpoint for --episode: POST /v1/chat/completions, on loopback. The key names the episode."""

import asyncio
import contextlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator
from functools import cache
from typing import Any

from aiohttp import web

from nanogrpo.environment.chat_model import Model, Reply
from nanogrpo.errors import EndEpisode, UserError

MOST_BYTES = 2**24  # of a request's body
MODELS: dict[str, Model] = {}  # of this worker's open episodes, by key


@contextlib.asynccontextmanager
async def serving(model: Model) -> AsyncIterator[None]:
    model.base_url = await asyncio.shield(_server())
    model.api_key = secrets.token_urlsafe(24)
    MODELS[model.api_key] = model
    try:
        yield
    finally:
        del MODELS[model.api_key]


@cache
def _server() -> asyncio.Task[str]:
    async def start() -> str:
        app = web.Application(client_max_size=MOST_BYTES)
        app.router.add_post("/v1/chat/completions", _complete)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        await web.SockSite(runner, listener, backlog=4096).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

    return asyncio.create_task(start())


async def _complete(request: web.Request) -> web.Response:
    if not (model := MODELS.get(request.headers.get("Authorization", "").removeprefix("Bearer "))):
        return _refusal(401, "the key is not that of an open episode. Use model.api_key")
    try:
        body = json.loads(await request.read())
        max_tokens = _checked_options(body, model)
        reply = await model.checked_turn(body.get("messages"), body.get("tools"), max_tokens)
    except web.HTTPRequestEntityTooLarge:
        return _refusal(413, f"the body is over the limit of {MOST_BYTES:,} bytes")
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        return _refusal(400, f"the body is not JSON: {error}")
    except (ValueError, UserError, EndEpisode) as error:
        return _refusal(400, str(error))

    message = _as_openai(reply)
    reason = "length" if not reply.finished else "tool_calls" if "tool_calls" in message else "stop"
    usage = {"prompt_tokens": reply.prompt_tokens, "completion_tokens": reply.new_tokens}
    usage["total_tokens"] = sum(usage.values())
    common = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": model.config.model}
    if not body.get("stream"):
        choice = {"index": 0, "message": message, "finish_reason": reason}
        return web.json_response(common | {"object": "chat.completion", "choices": [choice], "usage": usage})
    for index, call in enumerate(message.get("tool_calls", [])):
        call["index"] = index
    chunks: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": message, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}], "usage": usage},
    ]
    events = [json.dumps(common | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks] + ["[DONE]"]
    return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _checked_options(body: Any, model: Model) -> int | None:
    """Returns the limit of tokens. No other option of sampling is heeded: the run's own hold."""
    if not isinstance(body, dict):
        raise ValueError("the body must be a JSON object")
    if body.get("n") not in (None, 1):
        raise ValueError("n must be 1. Send a request for each answer")
    stop = body.get("stop") or []
    if any(string not in model.config.stop for string in (stop if isinstance(stop, list) else [stop])):
        raise ValueError("stop may only have strings that the run was given as --stop")
    max_tokens = body.get("max_completion_tokens", body.get("max_tokens"))
    if max_tokens is not None and (type(max_tokens) is not int or max_tokens < 1):
        raise ValueError("max_tokens must be a whole number above 0")
    return max_tokens


def _as_openai(reply: Reply) -> dict[str, Any]:
    texts = ["role", "content", "reasoning_content"]
    message = {name: reply.message[name] for name in texts if name in reply.message}
    for call in reply.message.get("tool_calls", []):
        function = {"name": call["function"]["name"], "arguments": json.dumps(call["function"]["arguments"])}
        id = call.get("id") or secrets.token_hex(5)[:9]  # Mistral's template insists on nine characters
        message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
    return message


def _refusal(status: int, cause: str) -> web.Response:
    return web.json_response({"error": {"message": cause, "type": "invalid_request_error"}}, status=status)
