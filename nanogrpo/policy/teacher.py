"""--teacher: a frozen model of any family. loss.distillation compares its log-probs with the policy's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.errors import UserError
from nanogrpo.packing import PackedRow
from nanogrpo.policy import pretrained

TRIAL_TEXT = f"{pretrained.ROUND_TRIP_TEXT} 1234567 + x_1^2  =\t3.14, naïve 你好"


@contextmanager
def _as_teacher() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("--model", "--teacher")) from error


def teacher_of(config: Config) -> PreTrainedConfig | None:
    if not config.teacher:
        return None
    return read_teacher(config.teacher, config.max_prompt_tokens, config.max_new_tokens, config.trust_remote_code)


@cache  # the planner asks for each layout
def read_teacher(name: str, prompt_tokens: int, new_tokens: int, trust_remote_code: bool) -> PreTrainedConfig:
    lengths: dict[str, Any] = {"max_prompt_tokens": prompt_tokens, "max_new_tokens": new_tokens}
    with _as_teacher():
        return pretrained.read_architecture(Config(model=name, trust_remote_code=trust_remote_code, **lengths))


def check_teacher(config: Config, tokenizer: Any) -> None:
    """Each of the policy's tokens must mean the same to the teacher. It may have further ones of its own."""
    assert config.teacher
    with _as_teacher():
        theirs = pretrained.load_tokenizer(replace(config, model=config.teacher, chat_template=None))
    differing = sorted(tokenizer.get_vocab().items() - theirs.get_vocab().items(), key=lambda item: item[1])
    ours_split, theirs_split = (one.encode(TRIAL_TEXT, add_special_tokens=False) for one in (tokenizer, theirs))
    if differing or ours_split != theirs_split:
        cause = (
            "token {1} is {0!r} only to the student".format(*differing[0]) if differing else "it splits text otherwise"
        )
        raise UserError(
            f"--teacher {config.teacher} has another tokenizer than {config.model}: {cause}. "
            "Choose a teacher with the same one."
        )
    if theirs.eos_token_id not in pretrained.eos_ids(config.model, tokenizer):
        raise UserError(
            f"--teacher {config.teacher} ends an answer with {theirs.eos_token}, and {config.model} with "
            f"{tokenizer.eos_token}, so it would be taught never to stop. Train it with --loss sft first."
        )
    with _as_teacher():
        pretrained.check_weights(config.teacher, teacher_of(config))


def within_vocabulary(teacher: Any) -> Callable[..., Any]:
    """Models pad one vocabulary to different sizes, and a policy may draw from its padding."""
    last = teacher.model.config.vocab_size - 1

    def forward(row: PackedRow, *args: Any, **options: Any) -> Any:
        row = replace(row, tokens=row.tokens.clamp(max=last), targets=row.targets.clamp(max=last))
        return teacher(row, *args, **options)

    return forward
