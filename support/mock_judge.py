"""An OpenAI-compatible server whose replies come from a function."""

import json
import math

from aiohttp import web

from support.mock_upstream import MockUpstream


class MockJudge(MockUpstream):
    """Replies with `respond(body)`: a probability of yes, a reply's text, or a `web.Response`.

    A probability becomes the more likely word, with `top_logprobs` if the request asks for them.
    Text is cut at `max_tokens` words.
    """

    def __init__(self, respond):
        super().__init__(owner="other")
        self.respond = respond

    async def _chat(self, request):
        body = await request.json()
        self.requests.append((body, dict(request.headers)))
        reply = self.respond(body)
        if isinstance(reply, web.Response):
            return reply
        logprobs = None
        if isinstance(reply, float):
            probabilities = {"Yes": reply * 0.9, "No": (1 - reply) * 0.9, "The": 0.1}
            reply = "Yes" if reply >= 0.5 else "No"
            if body.get("top_logprobs"):
                entries = {
                    token: {"token": token, "logprob": math.log(probability)}
                    for token, probability in probabilities.items()
                    if probability
                }
                logprobs = {"content": [entries[reply] | {"top_logprobs": [*entries.values()]}]}
        words = reply.split(" ")
        kept_words = words[: body.get("max_tokens")]
        choice = {
            "message": {"role": "assistant", "content": " ".join(kept_words)},
            "finish_reason": "stop" if kept_words == words else "length",
            "logprobs": logprobs,
        }
        usage = {"prompt_tokens": 7, "completion_tokens": len(kept_words)}
        return web.json_response({"choices": [choice], "usage": usage})


def parse_case(body):
    """Return the quoted conversation, answer and reference of a judge request."""
    return json.loads(body["messages"][-1]["content"].splitlines()[2])


def make_error_response(status, message=""):
    """Return an error in OpenAI's format."""
    return web.json_response({"error": {"message": message}}, status=status)
