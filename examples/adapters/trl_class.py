"""A class for TRL's environment_factory needs no adapter: --env examples/adapters/trl_class.py:Counter"""


class Counter:
    def reset(self, answer: str, **row: object) -> None:
        self.total, self.target = 0, int(answer)

    def add(self, number: int) -> int:
        """Add to the total.

        Args:
            number: How much.
        """
        self.total += number
        return self.total

    def get_reward(self) -> float:
        return float(self.total == self.target)
