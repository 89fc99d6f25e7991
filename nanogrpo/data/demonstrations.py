"""--loss sft: a row's written answer, and which tokens of its conversation are the assistant's."""

import os
import re

import numpy as np

from nanogrpo.data import cells
from nanogrpo.data.cells import Messages, Unusable, get
from nanogrpo.data.chat import Chat, Template, decode, end_of_turn
from nanogrpo.data.columns import Columns
from nanogrpo.data.readers import Row
from nanogrpo.errors import UserError
from nanogrpo.sample import Decoding, Prompt, Sample

COMPLETION_KEYS = ("completion", "response", "solution", "output", "answer")  # in order of preference
MARKS = "nanogrpo-question", "nanogrpo-answer"


def written_answer(row: Row, columns: Columns, is_arrow: bool) -> Messages:
    """What follows the prompt: the turns after the user's last, or else a column of text or of messages."""

    def turns_in(key: cells.Key | None) -> Messages:
        cell = cells.without_nulls(get(row, key)) if is_arrow else get(row, key)
        cell = cells.unflattened(cell) if columns.is_flattened and isinstance(cell, str) else cell
        return [cells.message(turn) for turn in cells.turns(cell) or []]

    turns = turns_in(columns.prompt)
    if turns and turns[-1]["role"] == "assistant":
        return turns[max(at for at, turn in enumerate(turns) if turn["role"] == "user") + 1 :]
    value = get(row, columns.answer)
    if (turns := turns_in(columns.answer)) and turns[-1]["role"] == "assistant":
        return turns
    if turns or not cells.as_text(value):
        raise Unusable("no written answer")
    return [{"role": "assistant", "content": value if isinstance(value, str) else cells.as_text(value)}]


class AssistantTurns:
    """A turn runs from the template's header for the assistant to the token that closes it."""

    def __init__(self, template: Template) -> None:
        self.tokenizer = tokenizer = template.tokenizer
        if not tokenizer.chat_template:
            raise UserError("--loss sft needs a chat template, and this model has none. Pass --chat-template.")
        question = {"role": "user", "content": MARKS[0]}
        history = [question, {"role": "assistant", "content": MARKS[1]}, question | {"content": "?"}]
        before_turn = template.apply([Chat("--loss sft", history)])[0].partition(MARKS[0])[2].partition(MARKS[1])[0]
        asking = tokenizer.apply_chat_template([question], **template.arguments | {"add_generation_prompt": True})
        given = asking.partition(MARKS[0])[2]
        self.header = os.path.commonprefix([before_turn, given])
        self.also_given = given.removeprefix(self.header)  # such as <think>, which the model then need not write
        closings = [decode(tokenizer, [id]) for id in (end_of_turn(tokenizer), tokenizer.eos_token_id)]
        self.closing = re.compile("|".join(map(re.escape, closings)))

    def spans(self, text: str, messages: Messages) -> list[tuple[int, int]]:
        """In characters."""
        starts = [header.end() for header in re.finditer(re.escape(self.header), text)] if self.header else []
        roles = [turn["role"] for turn in messages if turn["role"] != "system"]
        ends = [self.closing.search(text, start, end) for start, end in zip(starts, [*starts[1:], len(text)])]
        if len(starts) != roles.count("assistant") or not all(ends):
            raise Unusable("the chat template does not mark where each of the assistant's turns starts and ends")
        starts = [start + len(self.also_given) * text.startswith(self.also_given, start) for start in starts]
        return [(start, end.end()) for start, end in zip(starts, ends) if end]

    def sample_of(self, prompt: Prompt) -> Sample:
        """Under --loss sft, a prompt's text is the whole conversation."""
        encoded = self.tokenizer(prompt.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, token_ends = np.array(encoded.input_ids, np.int32), np.array(encoded.offset_mapping)[:, 1]
        edges = np.searchsorted(token_ends, np.ravel(self.spans(prompt.text, prompt.messages)), side="right").tolist()
        response = tokens[edges[0] : edges[-1]]
        between = tuple((start - edges[0], end - edges[0]) for start, end in zip(edges[1::2], edges[2::2]))
        logprobs = np.zeros(len(response), np.float32)
        return Sample(
            0, tokens[: edges[0]], Decoding(len(response)), response, logprobs, finished=True, inserted=between
        )
