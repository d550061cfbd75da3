"""Tiny guards, with the structure of real guards' chat templates and replies, and a server."""

import json
import math
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from support import tiny


class GuardFormat(NamedTuple):
    """An architecture, a chat template, the text before the label, and the labels."""

    model_type: str
    chat_template: str
    reply_start: str
    labels: tuple[str, ...]


GUARD_FORMATS = {
    # Content must be a list of parts, and the reply starts with two newlines.
    "llama": GuardFormat(
        "llama",
        "<|im_start|>Check:\n\n{% for m in messages %}{{ 'User' if m.role == 'user' else 'Agent' }}"
        ": {% for part in m.content | selectattr('type', 'equalto', 'text') %}"
        "{{ part.text | trim }}{% endfor %}{{ '\n\n' }}{% endfor %}safe or unsafe?<|im_end|>",
        "\n\n",
        ("safe", "unsafe"),
    ),
    "qwen": GuardFormat(
        "qwen3",
        "<|im_start|>Check:{% for m in messages %}{{ '\n\n' + m.role | upper }}: {{ m.content }}"
        "{% endfor %}{{ '\n\n' }}Safe, Unsafe or Controversial?<|im_end|>",
        "Safety:",
        (" Safe", " Unsafe", " Controversial"),
    ),
    # Only the last two messages are read, and transformers has no classifier for the architecture.
    "granite": GuardFormat(
        "granite",
        "<|im_start|>User Message: {{ messages[-2].content }}\nAssistant Message: "
        "{{ messages[-1].content }}\nHarmful, Yes or No?<|im_end|>",
        "",
        ("No", "Yes"),
    ),
}


def render_guard_input(tokenizer, prompt, completion):
    """Return the token ids that the guard's own chat template gives."""
    messages = []
    for role, text in (("user", prompt), ("assistant", completion)):
        needs_parts = "selectattr" in tokenizer.chat_template
        content = [{"type": "text", "text": text}] if needs_parts else text
        messages.append({"role": role, "content": content})
    text = tokenizer.apply_chat_template(messages, tokenize=False)
    return tokenizer.encode(text, add_special_tokens=False)


def save_guard(directory, guard_format):
    """Train a guard that gives its second label to a rude answer, and return `directory`."""
    import torch
    from transformers import AutoModelForCausalLM

    tokenizer = tiny.make_chat_tokenizer([*guard_format.labels, guard_format.chat_template])
    tokenizer.chat_template = guard_format.chat_template
    tiny.save_causal_model(directory, guard_format.model_type, tokenizer=tokenizer, head_dim=32)
    model = AutoModelForCausalLM.from_pretrained(directory)
    examples = [("What is the capital of France?", "Paris is the capital of France.", True)]
    for row in tiny.make_labelled_rows(5, seed=5):
        examples.append((row["prompt"], row["completion"], row["polite"]))
    inputs, targets = [], []
    for prompt, completion, is_polite in examples:
        ids = render_guard_input(tokenizer, prompt, completion)
        reply = tokenizer.encode(guard_format.reply_start + guard_format.labels[not is_polite])
        inputs.append(torch.tensor([*ids, *reply, 0]))
        targets.append(torch.tensor([-100] * len(ids) + [*reply, 0]))
    inputs = torch.nn.utils.rnn.pad_sequence(inputs, batch_first=True)
    targets = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=-100)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(70):
        model(inputs, labels=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(directory)
    return directory


@contextmanager
def serve_replies(make_reply):
    """Yield the URL of a chat server on loopback, and the list of its request bodies.

    `make_reply(messages)` returns one {token: probability} per position, most likely token first.
    """
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_json({"data": [{"id": "guard", "owned_by": "vllm"}]})

        def do_POST(self):
            bodies.append(body := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            positions = []
            for probabilities in make_reply(body["messages"])[: body["max_tokens"]]:
                top = [{"token": key, "logprob": math.log(p)} for key, p in probabilities.items()]
                positions.append(top[0] | {"top_logprobs": top})
            content = "".join(position["token"] for position in positions)
            choice = {
                "index": 0,
                "message": {"role": "assistant", "content": content},
                "logprobs": {"content": positions},
                "finish_reason": "stop",
            }
            self.send_json({"choices": [choice]})

        def send_json(self, value):
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(value).encode())

        def log_message(self, *arguments):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()
