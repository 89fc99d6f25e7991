"""rollouts.jsonl: a line for each sample, written by a run and read back by --replay."""

import hashlib
import json
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from nanogrpo.errors import UserError, printable
from nanogrpo.sample import ROUTES, TOP_K_IDS, Decoding, Group, Prompt, Sample, Score

ARRAYS = ("prompt_tokens", "response_tokens", "logprobs")
LINE_BYTES = 2**24
LINE_BYTES_PER_TOKEN = 2**14  # more, for its kept tokens and routes


def append(path: Path, step: int, group: Group) -> None:
    """orjson writes the arrays, ten times as fast. json writes the rest, which may hold half a Unicode character."""
    with path.open("ab") as file:
        for record in _records(step, group):
            arrays: dict[str, Any] = {name: np.ascontiguousarray(record.pop(name)) for name in ARRAYS}
            if per_token := record.pop("per_token"):
                arrays["per_token"] = {name: np.ascontiguousarray(array) for name, array in per_token.items()}
            numbers = orjson.dumps(arrays, option=orjson.OPT_SERIALIZE_NUMPY)
            file.write(json.dumps(record, default=str)[:-1].encode() + b", " + numbers[1:] + b"\n")


def append_text(path: Path, step: int, groups: list[Group]) -> None:
    """responses.txt: each group's best and worst response. The model's lines are marked, so none can pass for ours."""
    lines = []
    for group in groups:
        by_reward = sorted(
            group.samples, key=lambda id: (group.scores[id].reward is not None, group.samples[id].reward)
        )
        said = {id: one.last for id, one in group.transcripts.items() if one.turns}  # an episode's, with its replies
        prompt = next((one.prompt_text for one in said.values()), group.prompt.text)
        lines += [f"step {step}, prompt {group.prompt.id!r}: {group.outcome}", _quoted(prompt)]
        for id in [by_reward[-1], by_reward[0]][: len(set(group.rewards))] or by_reward[:1]:
            truncated = "" if group.samples[id].finished else ", truncated"
            text = said[id].text if id in said else group.responses.get(id, "")
            lines += [f"  reward {group.scores[id].reward}{truncated}:", _quoted(text)]
    with path.open("a", encoding="utf-8") as file:
        file.writelines(f"{printable(line)}\n" for line in lines)


def _quoted(text: str) -> str:
    return "\n".join(f"  | {line}" for line in text.splitlines())


def _records(step: int, group: Group) -> list[dict[str, Any]]:
    # A replayed file may not have said how it was sampled.
    knows_sampling = group.prompt.source != "replay" or next(iter(group.samples.values())).decoding.for_training
    records = []
    for id, episode in group.samples.items():
        score, transcript = group.scores[id], group.transcripts.get(id)
        for index, sample in enumerate(episode.sequences):
            record = {
                "step": step,
                "prompt_id": group.prompt.id,
                "prompt_tokens": sample.prompt_tokens,
                "response_tokens": sample.response_tokens,
                "logprobs": sample.logprobs,
                "per_token": sample.per_token,
                "reward": score.reward,
                "prompt": group.prompt.text,
                "response": group.responses.get(id, ""),
                "answer": group.prompt.answer,
                "finished": sample.finished,
                "group": min(group.samples),  # tells two groups apart when a small data set repeats within a step
                "version": sample.version,
                **({"sampling": _sampling(sample.decoding)} if knows_sampling else {}),
                **({"loss_mask": sample.loss_mask.astype(int).tolist()} if sample.inserted else {}),
                **({"episode": id} if transcript or episode.earlier else {}),
                **({"reward_parts": score.parts} if score.parts else {}),
                **({"columns": sample.columns} if sample.columns else {}),
                **({"reward_logs": logs} if (logs := score.metrics | score.extra) else {}),
            }
            if transcript and transcript.conversations:
                said = transcript.conversations[index]
                record["messages"] = said.prompt + said.messages
                record |= {"prompt": said.prompt_text, "response": transcript.response(index)}
            records.append(record)
    return records


def _sampling(decoding: Decoding) -> dict[str, float]:
    return {"temperature": decoding.temperature, "top_p": decoding.top_p, "top_k": decoding.top_k}


def _runs_of_zeros(mask: list[int], length: int) -> tuple[tuple[int, int], ...]:
    if len(mask) != length or not {1} <= set(mask) <= {0, 1}:
        raise ValueError("loss_mask must have a 0 or a 1 for each response token, and at least one 1")
    edges = np.flatnonzero(np.diff([1, *mask, 1])).tolist()
    return tuple(zip(edges[::2], edges[1::2]))


def _check_like_the_others(sample: Sample, shapes: dict[str, Any]) -> None:
    """A sample that lacks an array gets zeros, which for an engine's arrays would be wrong."""
    own = {TOP_K_IDS: None, ROUTES: None} | {name: array.shape[1:] for name, array in sample.per_token.items()}
    for name, shape in own.items():
        if shapes.setdefault(name, shape) != shape:
            raise ValueError(f"per_token's {name!r} differs in shape from that of its step's other samples")


class RolloutFile:
    """Checked whole when opened, then read a step at a time. Lines in a row with the same `step` are one batch."""

    def __init__(self, path: str, model: PreTrainedConfig, context: int, temperature: float | None = 1.0) -> None:
        """With no `temperature`, it does not matter how the file was sampled."""
        self.finished: list[tuple[int, float]] = []  # the offset and the reward of each line that is not truncated
        self.temperature = temperature
        self.path = Path(path)
        self.model = model
        self.vocab_size = model.vocab_size
        self.context = context
        self.offsets: list[int] = []  # where each batch starts, and where the last ends
        digest = hashlib.sha256()
        offset = 0
        step = None
        shapes: dict[str, Any] = {}  # of the step's arrays
        if not self.path.is_file():
            raise UserError(f"--replay {path} is not a file. Name a rollouts.jsonl from --save-rollouts or rollout.py.")
        with self.path.open("rb") as file:
            most_bytes = LINE_BYTES + LINE_BYTES_PER_TOKEN * context
            for number, line in enumerate(iter(lambda: file.readline(most_bytes + 1), b""), 1):
                if len(line) > most_bytes:
                    raise UserError(f"{path}, line {number}, is over the limit of {most_bytes:,} bytes. Remove it.")
                try:
                    record, sample = self.parse(line) if line.strip() else ({}, None)
                    if sample:
                        self.finished += [(offset, sample.reward)] * sample.finished
                        if not self.offsets or record["step"] != step:
                            self.offsets.append(offset)
                            step = record["step"]
                            shapes = {}
                        _check_like_the_others(sample, shapes)
                except (ValueError, TypeError, KeyError, OverflowError) as error:
                    cause = f"it has no {error}" if isinstance(error, KeyError) else error
                    raise UserError(f"{path}, line {number}, is not a rollout of this model: {cause}.") from error
                digest.update(line)
                offset += len(line)
        if not self.offsets:
            raise UserError(f"{path} holds no scored rollouts. Name another file for --replay.")
        self.offsets.append(offset)
        self.steps = len(self.offsets) - 1
        self.fingerprint = digest.hexdigest()

    def parse(self, line: bytes) -> tuple[dict[str, Any], Sample | None]:
        """A sample that could not be scored is left out."""
        try:
            record = orjson.loads(line)
        except orjson.JSONDecodeError:  # json also takes a byte-order mark, and half a Unicode character
            record = json.loads(line)
        _ = record["step"]
        _ = record["prompt_id"]
        if (reward := record["reward"]) is None:
            return record, None
        prompt = np.array(record["prompt_tokens"])
        response = np.array(record["response_tokens"])
        logprobs = np.array(record["logprobs"], np.float32)
        for tokens in (prompt, response):
            if tokens.ndim != 1 or tokens.dtype.kind != "i" or not 0 <= tokens.min() <= tokens.max() < self.vocab_size:
                raise ValueError(
                    f"prompt_tokens and response_tokens must each list ids from 0 to {self.vocab_size - 1}"
                )
        if logprobs.shape != response.shape or not np.isfinite(logprobs).all() or not math.isfinite(reward):
            raise ValueError("it needs a finite reward, and one finite log-prob for each response token")
        if len(prompt) + len(response) > self.context:
            raise ValueError(
                f"it is longer than --max-prompt-tokens plus --max-new-tokens, {self.context:,}. Raise those"
            )
        sample = Sample(0, prompt.astype(np.int32), Decoding(len(response)), response.astype(np.int32), logprobs)
        if record.get("loss_mask") is not None:
            sample.inserted = _runs_of_zeros(record["loss_mask"], len(response))
        sample.finished = bool(record.get("finished", True))
        sample.reward = reward
        sample.reward_parts = {name: float(value) for name, value in dict(record.get("reward_parts", {})).items()}
        sample.columns = {name: float(value) for name, value in dict(record.get("columns", {})).items()}
        for name, rows in dict(record.get("per_token", {})).items():
            array = np.array(rows)
            if array.shape[:1] != (sample.drawn_length,):
                raise ValueError(f"per_token's {name!r} must have a row for each token that the model sampled")
            sample.per_token[name] = self.typed(name, array)
        if self.temperature is not None and (sampling := record.get("sampling")):
            sample.decoding = Decoding(len(response), **sampling, for_training=True)
            self.check_sampling(sample)
        return record, sample

    def check_sampling(self, sample: Sample) -> None:
        """The trainer must compute the distribution that the sample was drawn from."""
        decoding = sample.decoding
        if not decoding.temperature:
            raise UserError(f"{self.path} was sampled greedily, which gives no gradient. Sample it at a temperature.")
        if decoding.temperature != self.temperature:
            raise UserError(
                f"{self.path} was sampled at another temperature. Pass --temperature {decoding.temperature}."
            )
        if (decoding.top_p < 1 or decoding.top_k) and TOP_K_IDS not in sample.per_token:
            raise UserError(
                f"{self.path} was sampled with top-p or top-k, but does not say which tokens were kept. "
                "Sample it with rollout.py's --top-p and --top-k, and not with the flags of an evaluation."
            )

    def typed(self, name: str, array: NDArray) -> NDArray:
        if name == TOP_K_IDS:
            if array.ndim != 2 or array.dtype.kind != "i" or not -1 <= array.min() <= array.max() < self.vocab_size:
                raise ValueError(f"{name!r} must have lists of ids from -1 to {self.vocab_size - 1}")
            return array.astype(np.int32)
        if name == ROUTES:
            experts = getattr(self.model, "num_experts", 0)
            shape = self.model.num_hidden_layers, getattr(self.model, "num_experts_per_tok", 0)
            if array.shape[1:] != shape or array.dtype.kind != "i" or not 0 <= array.min() <= array.max() < experts:
                raise ValueError(f"{name!r} must have {shape[1]} of {experts} experts for each of {shape[0]} layers")
            return array.astype(np.min_scalar_type(experts - 1))
        return array if array.dtype.kind in "bi" else array.astype(np.float32)

    def batch(self, index: int) -> list[Group]:
        groups: dict[str, Group] = {}
        first_ids: dict[str, int] = {}  # of each episode
        for id, (record, sample) in enumerate(self.parse(line) for line in self._lines(index) if line.strip()):
            if sample:
                text = str(record.get("prompt", ""))
                answer = record.get("answer")
                prompt = Prompt(record["prompt_id"], sample.prompt_tokens, text, answer, "replay")
                group = groups.setdefault(repr((prompt.id, record.get("group"))), Group(id, prompt, {}, outcome="kept"))
                if "episode" in record:
                    id = first_ids.setdefault(repr((group.position, record["episode"])), id)
                if before := group.samples.get(id):
                    sample.earlier = (*before.earlier, replace(before, earlier=()))
                sample.id = id
                sample.version = index
                group.samples[id] = sample
                group.scores[id] = Score(sample.reward, sample.reward_parts)
                group.responses[id] = str(record.get("response", ""))
        return list(groups.values())

    def prompt_at(self, offset: int) -> Prompt:
        """With the sample of that line in its row."""
        with self.path.open("rb") as file:
            file.seek(offset)
            record, sample = self.parse(file.readline())
        assert sample
        text = str(record.get("prompt", ""))
        return Prompt(
            record["prompt_id"], sample.prompt_tokens, text, record.get("answer"), "replay", {"sample": sample}
        )

    def _lines(self, index: int) -> Iterator[bytes]:
        with self.path.open("rb", buffering=2**20) as file:
            file.seek(self.offsets[index])
            while file.tell() < self.offsets[index + 1] and (line := file.readline()):
                yield line
