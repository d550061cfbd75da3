"""Requests generated from the OpenAPI schema get no 5xx, and responses that match the schema."""

import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from support.mock_upstream import MockUpstream
from support.serving import KEYS, serve

CHECKS = "not_a_server_error,response_schema_conformance,content_type_conformance"


class ConstantUpstream(MockUpstream):
    """Gives one answer, since a generated prompt is no valid script."""

    async def _chat(self, request):
        message = {"role": "assistant", "content": "0.99 fine"}
        return web.json_response({"choices": [{"message": message, "finish_reason": "stop"}]})


@pytest.mark.parametrize("key", KEYS.values())
def test_schemathesis_finds_no_failure(tmp_path, key):
    with serve(tmp_path, ConstantUpstream().url, constant_score=0.99) as service:
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{service.url}/openapi.json", "--header", f"Authorization: Bearer {key}"]
        command += ["--checks", CHECKS, "--max-examples", "100", "--seed", "0"]
        if key == KEYS["EXPOST_REVIEW_KEY"]:
            command += ["--include-path-regex", "^/v1/reviews"]
        assert subprocess.run(command, cwd=tmp_path, check=False).returncode == 0
