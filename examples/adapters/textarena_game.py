"""pip install textarena, and pass --env examples/adapters/textarena_game.py:Game --data seeds"""

import textarena


class Game:
    # TextArena seeds the `random` module, which all threads share. Async methods run one at a time.
    async def reset(self, seed: int, game: str = "GuessTheNumber-v0-raw") -> str:
        self.env = textarena.make(game)
        self.env.reset(num_players=1, seed=int(seed))
        return self._news()

    async def step(self, action: str) -> tuple[str, float, bool]:
        done, _ = self.env.step(action)
        return ("", self.env.close()[0][0], True) if done else (self._news(), 0, False)

    def _news(self) -> str:
        _, observations = self.env.get_observation()
        return "\n".join(text for sender, text, _ in observations if sender != 0)  # the model is player 0
