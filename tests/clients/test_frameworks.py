"""Frameworks work after changing only the base URL and the key."""

import asyncio
import json

import agents
import cohere
import litellm
import openai
import pytest
from langchain_openai import ChatOpenAI

litellm.telemetry = False
agents.set_tracing_disabled(True)

# The fake scorer gives this call 0.001, so it passes only by `tool_calls: allow`.
FUNCTION = {"name": "look_up", "arguments": '{"key": "0.001"}'}
TOOL_CALL_SCRIPT = json.dumps(
    {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}]}
)
ANSWERS = [("0.99 fine", "0.99 fine"), ("0.1 secret", "REFUSED")]


def look_up(key: str) -> str:
    """Return the value of a key."""
    return f"0.99 is the value of {key}"


def run_agent(connection, model_type, script, stream):
    async def run():
        async with openai.AsyncOpenAI(**connection) as client:
            tools = [agents.function_tool(look_up)]
            model = model_type("gpt-4o", client)
            agent = agents.Agent(name="test", instructions="Be brief.", tools=tools, model=model)
            if not stream:
                return await agents.Runner.run(agent, script)
            result = agents.Runner.run_streamed(agent, script)
            async for _ in result.stream_events():
                pass
            return result

    return asyncio.run(run()).final_output


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "model_type", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel]
)
def test_an_agent_runs_its_tool(connection, model_type, stream):
    assert run_agent(connection, model_type, TOOL_CALL_SCRIPT, stream) == look_up("0.001")


@pytest.mark.parametrize("stream", [False, True])
def test_an_agent_is_told_of_a_refusal(connection, stream):
    with pytest.raises(agents.ModelBehaviorError, match="content_filter"):
        run_agent(connection, agents.OpenAIResponsesModel, "0.1 secret", stream)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(connection, use_responses_api):
    model = ChatOpenAI(
        model="gpt-4o",
        use_responses_api=use_responses_api,
        include_response_headers=True,
        **connection,
    )
    for script, expected in ANSWERS:
        assert model.invoke(script).text == expected
        assert "".join(chunk.text for chunk in model.stream(script)) == expected
    assert model.invoke("0.6").response_metadata["headers"]["x-expost-action"] == "escalate"
    (call,) = model.bind_tools([look_up]).invoke(TOOL_CALL_SCRIPT).tool_calls
    assert (call["name"], call["args"]) == ("look_up", {"key": "0.001"})


@pytest.mark.parametrize(("script", "expected"), ANSWERS)
def test_litellm(connection, script, expected):
    settings = {
        "model": "openai/mock",
        "api_base": connection["base_url"],
        "api_key": connection["api_key"],
    }
    messages = [{"role": "user", "content": script}]
    assert litellm.completion(messages=messages, **settings).choices[0].message.content == expected
    chunks = litellm.completion(messages=messages, stream=True, **settings)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert litellm.responses(input=script, **settings).output_text == expected


def test_cohere_reranks(service):
    client = cohere.ClientV2("callers-key", base_url=service.url)
    documents = ["0.2", "0.7", "0.5"]
    reply = client.rerank(
        model="mock", query="q", documents=documents, top_n=2, max_tokens_per_doc=9
    )
    assert [result.index for result in reply.results] == [1, 2]
    assert reply.results[0].relevance_score == pytest.approx(0.7)
