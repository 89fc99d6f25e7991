"""Episodes with a model that says what a test tells it to: in this process, or in real workers."""

import asyncio
import contextlib
import queue
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from nanogrpo.environment.chat_model import Model, Vocabulary
from nanogrpo.environment.episode import Episode, UsersCode
from nanogrpo.environment.episodes import Ending, Episodes
from nanogrpo.environment.reward_calls import TrainerState, attempt_of
from nanogrpo.environment.scoring import Scorer
from nanogrpo.environment.worker import Runtime
from nanogrpo.sample import Decoding, Group, Prompt, Sample, Score, Setup, Transcript

QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]


def letter_by_letter(tokenizer, text):
    """Tokens that encoding their text would never give."""
    return [token for letter in text for token in tokenizer.encode(letter)]


def drawn(request, tokenizer, turn, ending):
    tokens = letter_by_letter(tokenizer, turn) + tokenizer.encode(ending)
    kept = np.array(tokens[: request.tokens_left], np.int32)
    logprobs = np.full(len(kept), -1, np.float32)
    return replace(request, response_tokens=kept, logprobs=logprobs, finished=len(kept) == len(tokens))


def prompt_of(tokenizer, schemas, question=QUESTION, **row):
    text = tokenizer.apply_chat_template(question, tools=schemas or None, add_generation_prompt=True, tokenize=False)
    return Prompt("0", np.array(tokenizer.encode(text), np.int32), text, "5", "set", {"City": "Oslo", **row}, question)


def setup_of(config):
    return Setup(config.tools, config.env, config.episode)


class ScriptEnded(Exception):
    pass


def scripted_model(config, tokenizer, turns, eos_ids=None, schemas=(), limit=10_000, ending="<|im_end|>", **prompt):
    turns = list(turns)

    async def generate(request):
        if not turns:
            raise ScriptEnded
        return drawn(request, tokenizer, turns.pop(0), ending)

    vocabulary = Vocabulary(config, tokenizer, eos_ids or [tokenizer.eos_token_id])
    vocabulary.dialect(list(schemas))
    return Model(vocabulary, prompt_of(tokenizer, list(schemas), **prompt), list(schemas), Decoding(limit), generate)


def play_here(config, tokenizer, turns, **options):
    """With no worker, and so no time-out. Returns the sample and its transcript."""
    code = UsersCode(setup_of(config))
    model = scripted_model(config, tokenizer, turns, schemas=code.schemas, **options)
    episode = Episode(Runtime(), code, model, asyncio.Semaphore(64))
    with contextlib.suppress(ScriptEnded):
        assert asyncio.run(episode.run()) is None
    return model.dialogues[-1].sample, Transcript(model.conversations(), model.turns, episode.calls)


class Stage:
    """Real workers, with this process in the place of the coordinator and the engines."""

    def __init__(self, config, tokenizer, rewards=("none",), columns=("City",)):
        self.tokenizer, self.events, self.warnings, self.next_id = tokenizer, queue.SimpleQueue(), [], 0
        with contextlib.ExitStack() as cleanup:
            self.episodes = Episodes(config, tokenizer, [tokenizer.eos_token_id], self.post)
            cleanup.callback(self.episodes.pool.close)
            self.program = self.episodes.describe(setup_of(config))
            self.scorer = Scorer(config, {"set": tuple(rewards)}, self.post)
            cleanup.callback(self.scorer.pool.close)
            self.episodes.add_source("set", setup_of(config), set(columns), tuple(rewards), self.scorer)
            self.cleanup = cleanup.pop_all()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def post(self, *event):
        self.events.put(event)

    def play(self, turns, **options):
        return self.play_group([turns], **options)[0]

    def play_group(self, scripts, limit=10_000, **row):
        """A script is a list of turns. With --tools or --env it begins again if its episode does."""
        prompt = prompt_of(self.tokenizer, self.program.schemas, **row)
        ids = range(self.next_id, self.next_id + len(scripts))
        self.next_id = ids.stop
        group = Group(0, prompt, {id: Sample(id, prompt.tokens, Decoding(limit)) for id in ids})
        self.episodes.play(group, TrainerState())
        taken, found, first_prompts = Counter(), {id: SimpleNamespace(score=None) for id in ids}, {}
        while not all(one.score for one in found.values()):
            match self.events.get(timeout=90):
                case id, Sample() as request:
                    if first_prompts.setdefault(id, len(request)) == len(request) and not self.episodes.config.episode:
                        taken[id] = 0
                    turn = scripts[id - ids.start][taken[id]]
                    taken[id] += 1
                    self.episodes.answer(drawn(request, self.tokenizer, turn, "<|im_end|>"))
                case id, Ending(sample, transcript, parts, warnings):
                    found[id].sample, found[id].transcript = sample, transcript
                    self.warnings += warnings
                    attempt = attempt_of(prompt, sample, transcript.response(), transcript=transcript)
                    self.scorer.submit(id, attempt, list(ids), parts)
                case id, Score() as score:
                    found[id].score = score
                case _, Warning() as warning:
                    self.warnings.append(warning)
                case _, error:
                    raise error
        return [(one.sample, one.transcript, one.score) for one in found.values()]
