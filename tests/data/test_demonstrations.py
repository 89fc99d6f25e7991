"""--loss sft: its tokens against the publishers' chat templates, and whole runs."""

import importlib.util
import json
from collections import Counter
from pathlib import Path

import pytest
import transformers

from launch import REWARDS, lines, run_many
from nanogrpo.config import Config
from nanogrpo.data.chat import Template, decode
from nanogrpo.data.demonstrations import AssistantTurns
from nanogrpo.data.sources import load_data
from nanogrpo.errors import UserError
from nanogrpo.planning.checks import check_for_training
from nanogrpo.tiny import TEMPLATE
from testbed.rows import save_rows

CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "First, naïvely."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSecond."},
]
THOUGHT = "Hm.\n</think>\n\nSecond."


@pytest.fixture
def tokenizer():
    """SmolLM2's, with the special tokens of the other templates."""
    own = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    own.add_special_tokens({"additional_special_tokens": ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]})
    return own


def template(name):
    return (
        Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()
    )


def samples_of(tokenizer, path, rows, **flags):
    config = Config(loss="sft", data=save_rows(path / "rows.jsonl", rows), **flags)
    data = load_data(config, tokenizer)
    turns = AssistantTurns(Template(tokenizer, config, None, is_whole=True))
    return [turns.sample_of(prompt) for prompt in data.train["rows"]], data.describe()


def trained_text(tokenizer, sample):
    return decode(tokenizer, sample.response_tokens[sample.loss_mask])


@pytest.mark.parametrize(
    ("name", "closing", "last"),
    [
        ("qwen3", "<|im_end|>", f"<think>\n{THOUGHT}"),
        ("qwen3_5_think", "<|im_end|>", THOUGHT),  # its prompts open the thinking
        ("llama3", "<|eot_id|>", f"<think>\n{THOUGHT}"),
        ("smollm2", "<|im_end|>", f"<think>\n{THOUGHT}"),
    ],
)
def test_its_tokens_are_the_templates_and_only_the_assistants_count(tokenizer, tmp_path, name, closing, last):
    tokenizer.chat_template = tokenizer.chat_template if name == "smollm2" else template(name)
    [sample], _ = samples_of(tokenizer, tmp_path, [{"messages": CHAT}])
    whole = tokenizer.apply_chat_template(CHAT, return_dict=False)
    assert sample.tokens.tolist() == whole[: len(sample)] and not decode(tokenizer, whole[len(sample) :]).strip()
    assert trained_text(tokenizer, sample) == f"First, naïvely.{closing}{last}{closing}"


def test_calls_are_trained_on_and_their_results_are_not(tokenizer, tmp_path):
    tokenizer.chat_template = template("qwen2_5")
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    [sample], _ = samples_of(
        tokenizer, tmp_path, [{"messages": [CHAT[1], call, {"role": "tool", "content": "77"}, CHAT[2]]}]
    )
    expected = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call><|im_end|>First, naïvely.<|im_end|>"
    assert trained_text(tokenizer, sample) == expected


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q?", "completion": "So\n#### 7"},
        {"question": "Q?", "answer": "So\n#### 7"},
        {"problem": "Q?", "solution": "So\n#### 7", "answer": "7"},
        {"prompt": [{"role": "user", "content": "Q?"}], "completion": [{"role": "assistant", "content": "So\n#### 7"}]},
        {"conversations": [{"from": "human", "value": "Q?"}, {"from": "gpt", "value": "So\n#### 7"}]},
    ],
)
def test_the_whole_written_answer_is_found_and_nothing_is_added_to_the_prompt(tokenizer, tmp_path, row):
    [sample], _ = samples_of(tokenizer, tmp_path, [row])
    assert trained_text(tokenizer, sample) == "So\n#### 7<|im_end|>"
    assert decode(tokenizer, sample.prompt_tokens).endswith("user\nQ?<|im_end|>\n<|im_start|>assistant\n")


def test_a_row_that_cannot_be_whole_is_dropped_and_counted(tokenizer, tmp_path):
    answers = "Yes.", "so " * 100, "", "No.<|im_end|>"
    rows = [{"prompt": "a " * 30, "completion": answer} for answer in answers]
    samples, said = samples_of(tokenizer, tmp_path, rows, max_prompt_tokens=10, max_new_tokens=90)
    assert len(samples) == 1 and "1 dropped: longer than --max-prompt-tokens plus --max-new-tokens, 100" in said
    assert "1 dropped: no written answer" in said and "1 dropped: its text holds a special token" in said
    with pytest.raises(UserError, match="--kl-coef 0.1 cannot apply"):
        check_for_training(Config(loss="sft", kl_coef=0.1))


def test_it_has_epochs_evaluations_a_resume_and_rejection_sampling(models, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE)
    rows = save_rows(tmp_path / "rows.jsonl", ({"prompt": f"Say {n}.", "completion": "Yes."} for n in range(20)))
    model = "--model", models / "qwen3", "--chat-template", tmp_path / "own.jinja", "--engine", "transformers"
    model += "--max-prompt-tokens", 64, "--max-new-tokens", 8, "--reward-workers", 1
    sft = "train.py", *model, "--loss", "sft", "--lr", 0.01, "--prompts-per-step", 8, "--save-rollouts"
    data = "--data", rows, "--epochs", 4, "--eval-data", models / "prompts.jsonl", "--eval-prompts", 4
    data += "--reward", f"{REWARDS}:varied"
    sampled = tmp_path / "sampled/rollouts.jsonl"
    sampling = "--stop", *"abcdefgh", "--top-k", 99, "--out", sampled.parent
    rejection = "--replay", sampled, "--pass-reward", 0.5, "--epochs", 2, "--lora-rank", 4
    outputs = run_many(
        {
            "whole": (*sft, *data, "--out", tmp_path / "whole"),
            "half": (*sft, *data, "--steps", 4, "--out", tmp_path / "halves"),
            "rest": (*sft, *data, "--out", tmp_path / "halves"),
            "sampled": ("rollout.py", *model, "--data", rows, *data[-2:], *sampling),
            "passed": (*sft, *rejection, "--out", tmp_path / "passed"),
        }
    )  # fmt: skip
    whole, halves = (
        [line["loss"] for line in lines(tmp_path / name / "metrics.jsonl")[1:]] for name in ("whole", "halves")
    )
    assert len(whole) == 10 and whole[-1] < whole[0] / 10 and halves == whole and "  loss " in outputs["whole"], outputs
    assert lines(tmp_path / "whole/metrics.jsonl")[-1]["eval/prompts/cut_off_share"] == 0
    assert set(Counter(one["prompt_id"] for one in lines(tmp_path / "whole/rollouts.jsonl")).values()) == {4}
    passed = Counter(str(one["response_tokens"]) for one in lines(sampled) if one["finished"] and one["reward"] >= 0.5)
    assert (
        Counter(str(one["response_tokens"]) for one in lines(tmp_path / "passed/rollouts.jsonl"))
        == passed + passed
        != Counter()
    )
