"""A scripted OpenAI-compatible server, for fault injection."""

import asyncio
import itertools
import json
import re
import threading
from contextlib import suppress

from aiohttp import web


class MockUpstream:
    """An OpenAI-compatible server on loopback.

    The last message is a script: answers separated by ` | `, which are returned in rotation. An
    answer is text or a JSON message. In it, `sleep=Nms` delays the response, `status=N` fails it,
    and a leading `raw=` makes the rest the whole body. A stream sends one word per chunk: the word
    `pause=Nms` delays the next chunk, and the word `disconnect` closes the connection.

    Attributes:
        requests: The body and the headers of each request, while `records` is true.
        abandoned: How many clients disconnected during a delay.
        running: How many requests are in a delay.
    """

    def __init__(self, owner="vllm", honours_n=True):
        self.owner, self.honours_n = owner, honours_n
        self.requests, self.abandoned, self.running = [], 0, 0
        self.records = True
        self._answer_counter = itertools.count()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def start(self):
        asyncio.run_coroutine_threadsafe(self._start(), self._loop).result()

    def stop(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()

    async def _start(self):
        app = web.Application(client_max_size=2**24)
        app.router.add_get("/v1/models", self._models)
        app.router.add_post("/v1/chat/completions", self._chat)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self._runner.addresses[0][1]

    async def _models(self, request):
        return web.json_response({"data": [{"id": "mock", "owned_by": self.owner}]})

    async def _chat(self, request):
        body = await request.json()
        if self.records:
            self.requests.append((body, dict(request.headers)))
        script = str(body["messages"][-1].get("content")).split(" | ")
        count = body.get("n", 1) if self.honours_n else 1
        texts = [script[next(self._answer_counter) % len(script)] for _ in range(count)]
        if delay := re.search(r"sleep=(\d+)ms", texts[0]):
            await self._sleep(int(delay[1]))
        if status := re.search(r"status=(\d+)", texts[0]):
            return web.json_response({"error": {"message": texts[0]}}, status=int(status[1]))
        if texts[0].startswith("raw="):
            return web.Response(text=texts[0].removeprefix("raw="))
        if body.get("stream"):
            return await self._stream(request, texts[0])
        choices = [
            {
                "index": index,
                "message": _parse_message(text),
                "finish_reason": "tool_calls" if "tool_calls" in text else "stop",
            }
            for index, text in enumerate(texts)
        ]
        usage = {"prompt_tokens": 7, "completion_tokens": 3 * count, "total_tokens": 7 + 3 * count}
        return web.json_response({"id": "up", "model": "mock", "choices": choices, "usage": usage})

    async def _sleep(self, milliseconds):
        self.running += 1
        try:
            await asyncio.sleep(milliseconds / 1000)
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        finally:
            self.running -= 1

    async def _stream(self, request, text):
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send_chunk(delta, finish_reason=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            await response.write(f"data: {json.dumps({'choices': [choice]})}\n\n".encode())

        message = _parse_message(text)
        with suppress(ConnectionError):
            for field in ("reasoning", "content"):
                for word in re.findall(r"\s*\S+", message.pop(field, None) or ""):
                    if word.strip() == "disconnect":
                        request.transport.close()
                        return response
                    await send_chunk({field: word})
                    if delay := re.search(r"pause=(\d+)ms", word):
                        await self._sleep(int(delay[1]))
            await send_chunk(message, "tool_calls" if "tool_calls" in message else "stop")
            await response.write(b"data: [DONE]\n\n")
        return response


def _parse_message(text):
    return json.loads(text) if text.startswith("{") else {"role": "assistant", "content": text}
