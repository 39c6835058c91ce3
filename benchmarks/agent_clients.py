"""A tool loop and a structured answer with three agent libraries, each at its default settings.

pip install langchain langchain-openai 'pydantic-ai-slim[openai]' openai-agents
python benchmarks/agent_clients.py http://127.0.0.1:8000/v1

The model chooses whether to call the tool, so it must be one that was trained to.
"""

import os
import sys

from pydantic import BaseModel

TASK = "What is the weather in Oslo?"
EXTRACT = "Ada Lovelace is 36 years old. Give her name and age."
calls = []


class Person(BaseModel):
    name: str
    age: int


def get_weather(city: str) -> str:
    """Get the current weather in a city."""
    calls.append(city)
    return "Snow, and 17 degrees below zero."


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="any")
    yield create_agent(model, [get_weather]).invoke({"messages": [TASK]})["messages"][-1].content
    yield model.with_structured_output(Person).invoke(EXTRACT)


def pydantic_ai():
    from pydantic_ai import Agent

    yield Agent("openai:any", tools=[get_weather]).run_sync(TASK).output
    yield Agent("openai:any", output_type=Person).run_sync(EXTRACT).output


def agents_sdk():
    from agents import Agent, Runner, function_tool

    yield Runner.run_sync(Agent("a", tools=[function_tool(get_weather)]), TASK).final_output
    yield Runner.run_sync(Agent("a", output_type=Person), EXTRACT).final_output


def main():
    os.environ |= {
        "OPENAI_BASE_URL": sys.argv[1],
        "OPENAI_API_KEY": os.environ.get("SHARDWRIGHT_API_KEY", "unused"),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
    }
    failures = 0
    for library in (langchain, pydantic_ai, agents_sdk):
        calls.clear()
        answer, person = library()
        passed = bool(calls and answer) and isinstance(person, Person)
        failures += not passed
        print(library.__name__, "ok" if passed else "FAILED", calls, repr(answer), repr(person))
    sys.exit(failures)


if __name__ == "__main__":
    main()
