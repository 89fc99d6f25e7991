"""pip install openai, and pass --episode examples/adapters/openai_client.py:play"""

from typing import Any

import openai

CLIENT = openai.AsyncOpenAI(api_key="unset", timeout=None)  # copies of it share its connections


async def play(model: Any, messages: list[Any], answer: str) -> float:
    """The model answers, and then answers again without seeing how it got there."""
    chat = CLIENT.with_options(base_url=model.base_url, api_key=model.api_key).chat.completions
    draft = (await chat.create(model="policy", messages=messages)).choices[0].message.content or ""
    review = {"role": "user", "content": f"{messages[-1]['content']}\nA draft says: {draft.rpartition('</think>')[2]}"}
    final = (await chat.create(model="policy", messages=[review])).choices[0].message.content or ""
    return float(final.split()[-1:] == [answer])
