"""pip install openai-agents, and pass --episode examples/adapters/openai_agents.py:play"""

from typing import Any

import agents
import openai

agents.set_tracing_disabled(True)  # or it would upload each episode
CLIENT = openai.AsyncOpenAI(api_key="unset", timeout=None)
ADD = agents.function_tool(lambda number: number + 1, name_override="add", description_override="Add one.")


async def play(model: Any, prompt: str, answer: str) -> float:
    client = CLIENT.with_options(base_url=model.base_url, api_key=model.api_key)
    agent = agents.Agent("solver", tools=[ADD], model=agents.OpenAIChatCompletionsModel("policy", client))
    try:
        return float((await agents.Runner.run(agent, prompt, max_turns=None)).final_output.split()[-1:] == [answer])
    except agents.ModelBehaviorError:  # such as a call of no tool; the model must learn from that too
        return 0.0
