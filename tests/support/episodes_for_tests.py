"""Classes for --env, functions for --episode, and rewards that go with them."""

import asyncio
import inspect
import json
import os
import sqlite3
import time
import urllib.request


def note(path, *words):
    with open(path, "a") as file:
        print(*words, file=file)


class Game:
    """It does what the action says. Its connection can be neither pickled nor used from another thread."""

    def reset(self, city, log):
        self.database, self.log = sqlite3.connect(":memory:"), log
        note(log, 1)
        return f" Go, {city}.", {}

    def step(self, action):
        self.database.execute("select 1")
        if action == "raise":
            raise ValueError("the board is gone")
        if action == "hang":
            time.sleep(600)
        special = {"end": (None, 0, True), "gym": ("", 7, False, True, {}), "text": "Hm.", "": ("", -1, True)}
        return special.get(action) or (f"Got {action}.", int(action), False)

    def close(self):
        note(self.log, -1)


class Sums:
    def reset(self, **row):
        assert row == {"City": "Oslo"}
        self.total = 0

    def add(self, number: int) -> int:
        """Add to the total.

        Args:
            number: How much.
        """
        self.total += number
        return self.total

    def get_reward(self):
        return 0.5

    def close(self):
        del self.total


def own_total(environment):
    return environment.total


def totals_of_group(completions, **more):
    return [sum(one.total for one in more["environments"])] * len(completions)


class Digits:
    """While the file `marks` exists, its steps hang."""

    async def reset(self, seed, log=os.devnull, marks=""):
        self.log, self.marks = log, marks
        note(log, 1, os.getpid())
        return f"{100 + seed}?"

    def step(self, action):
        if os.path.exists(self.marks):
            note(self.marks, os.getpid())
            time.sleep(600)
        return "", float(action > "4"), True

    async def close(self):
        note(self.log, -1, os.getpid())


async def two_players(model, messages):
    first = await model.chat(messages)
    second = await model.chat([{"role": "user", "content": first["content"]}])
    last = await model.chat([*messages, first, {"role": "user", "content": second["content"]}])
    value = eval(last["content"], {"asyncio": asyncio, "time": time})
    return await value if inspect.isawaitable(value) else value


def by_turn(response):
    return [1, 2, 3]


def over_http(model, messages, answer):
    """A plain function with a blocking client. It grows one conversation, and begins another."""

    def chat(messages):
        body = json.dumps({"messages": messages, "temperature": 0}).encode()
        request = urllib.request.Request(f"{model.base_url}/chat/completions", body)
        request.add_header("Authorization", f"Bearer {model.api_key}")
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
            return json.load(reply)["choices"][0]["message"]

    second = chat([*messages, chat(messages), {"role": "user", "content": answer}])
    return float(chat([{"role": "user", "content": f"1{answer}1?"}])["content"] > second["content"])
