"""Fixtures for scripts/test-clients.sh. No client may contact anything but the local service."""

import os

import pytest

from support.mock_upstream import MockUpstream
from support.serving import POLICY, serve

os.environ |= {
    "LANGCHAIN_TRACING_V2": "false",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_TELEMETRY": "False",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
}


@pytest.fixture(scope="session")
def upstream():
    return MockUpstream()


@pytest.fixture(scope="session")
def service(tmp_path_factory, upstream):
    policy = POLICY + "tool_calls: allow"
    directory = tmp_path_factory.mktemp("service")
    with serve(directory, upstream.url, policy, aliases={"gpt-4o": "main"}) as service:
        yield service


@pytest.fixture
def connection(service):
    return {"base_url": f"{service.url}/v1", "api_key": "callers-key"}
