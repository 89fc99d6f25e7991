"""pip install gem-llm, and pass --env examples/adapters/gem_game.py:Game --data seeds"""

from typing import Any

import gem


class Game:
    # GEM seeds the `random` module, which all threads share. Async methods run one at a time.
    async def reset(self, seed: int, game: str = "game:GuessTheNumber-v0-easy") -> Any:
        self.env = gem.make(game)
        return self.env.reset(seed=int(seed))

    async def step(self, action: str) -> Any:
        return self.env.step(action)
