"""pip install openenv-core, and pass --env examples/adapters/openenv_client.py:Remote --max-episodes N

N is as many sessions as the server holds. This one's actions and observations have a field `message`.
"""

from openenv.core import GenericEnvClient


class Remote:
    async def reset(self, seed: int, url: str = "http://127.0.0.1:8000") -> str:
        self.client = GenericEnvClient(base_url=url)
        await self.client.connect()
        return (await self.client.reset(seed=int(seed))).observation["message"]

    async def step(self, action: str) -> tuple[str, float | None, bool]:
        result = await self.client.step({"message": action})
        return result.observation["message"], result.reward, result.done

    async def close(self) -> None:
        await self.client.close()
