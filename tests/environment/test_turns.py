"""Tool turns with a scripted model, against the real chat templates of Qwen3 and Qwen2.5. And stop strings."""

import asyncio
import importlib.util
import json
import queue
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pytest
import transformers
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import tools_for_tests
from launch import ROOT
from nanogrpo.config import Config
from nanogrpo.data.chat import decode, without_overhang
from nanogrpo.data.sources import load_data
from nanogrpo.environment.reward_calls import Attempt, score
from nanogrpo.environment.reward_specs import load_rewards
from nanogrpo.environment.tools import JSON_IN_TAGS, Dialect, Tools
from nanogrpo.errors import UserError
from nanogrpo.sample import Decoding, Group, Prompt, Sample
from nanogrpo.sampler import StopStrings

NAMES = "add", "echo", "count", "fail"
CONFIG = Config(tools=tuple(f"{tools_for_tests.__file__}:{name}" for name in NAMES), tool_timeout=5, max_turns=3)
QUESTION = [{"role": "user", "content": "What is 2 + 3?"}]


def template(name):
    spec = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    return Path(spec.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def tokenizer():
    """With merges across a result's end, as Qwen's has, so that it matters where a text is cut."""
    bpe = Tokenizer(models.BPE())
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+\n*|\s+"), "isolated")
    bpe.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    bpe.decoder = decoders.ByteLevel()
    learning = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False
    )
    bpe.train_from_iterator([template("qwen3"), "Done.\nyes!\n\n" * 50], learning)
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, eos_token="<|im_end|>", chat_template=template("qwen3")
    )


@pytest.fixture(scope="module")
def running(tokenizer):
    events = queue.SimpleQueue()
    tools = Tools(CONFIG, tokenizer, lambda *event: events.put(event))
    yield tools, events
    tools.close()
    assert tools.server.poll() is not None


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def letter_by_letter(tokenizer, text):
    """Tokens that encoding their text would never give."""
    return [token for letter in text for token in tokenizer.encode(letter)]


def play(running, turns, limit=10_000, ending="<|im_end|>"):
    tools, events = running
    tokenizer = tools.tokenizer
    text = tokenizer.apply_chat_template(QUESTION, tools=tools.schemas, add_generation_prompt=True, tokenize=False)
    prompt = Prompt("0", np.array(tokenizer.encode(text), np.int32), text, "5", "set", {"City": "Oslo"})
    sample, group = Sample(0, prompt.tokens, Decoding(limit)), Group(0, prompt, {})
    for turn in turns:
        drawn = letter_by_letter(tokenizer, turn) + tokenizer.encode(ending)
        tokens = np.append(sample.response_tokens, drawn).astype(np.int32)
        sample = replace(
            sample, response_tokens=tokens, logprobs=np.append(sample.logprobs, [-1] * len(drawn)), finished=True
        )
        if not tools.take_turn(sample, group, [tokenizer.eos_token_id]):
            break
        while not (sample := tools.returned(*events.get(timeout=60))):
            pass
        if not sample.tokens_left:
            break
    return sample, group


def results(group):
    return [message["content"] for message in group.transcripts[0].messages if message["role"] == "tool"]


SCRIPTS = {
    "one call": [[("add", dict(a=2, b=3), "5")]],
    "several at once": [
        [
            ("echo", dict(text="Done.", seconds=0.2), "Done."),
            ("add", dict(a=1, b=1), "2"),
            ("echo", dict(text="yes!\n"), "yes!\n"),
        ]
    ],
    "three turns": [[("count", {}, f'{{"city": "Oslo", "calls": {n}}}') for n in some] for some in ([1], [2, 3], [4])],
}


@pytest.mark.parametrize("script", SCRIPTS)
@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_the_tokens_between_turns_are_the_templates(running, tokenizer, monkeypatch, name, script):
    monkeypatch.setattr(tokenizer, "chat_template", template(name))
    thinking = "<think>\nHm.\n</think>\n\n" * (name == "qwen3")
    turns = [thinking + "\n".join(call(tool, **given) for tool, given, _ in calls) for calls in SCRIPTS[script]]
    sample, group = play(running, [*turns, thinking + "It is 5."])

    messages = list(QUESTION)
    for calls in SCRIPTS[script]:
        made = [{"function": {"name": tool, "arguments": given}} for tool, given, _ in calls]
        messages += [{"role": "assistant", "content": thinking, "tool_calls": made}]
        messages += [{"role": "tool", "content": result} for *_, result in calls]
    messages += [{"role": "assistant", "content": thinking + "It is 5."}]
    whole = tokenizer.apply_chat_template(messages, tools=running[0].schemas, tokenize=False)
    assert decode(tokenizer, sample.tokens) + "\n" == whole

    eos = [tokenizer.eos_token_id]
    drawn = [token for turn in [*turns, thinking + "It is 5."] for token in letter_by_letter(tokenizer, turn) + eos]
    assert (
        sample.response_tokens[sample.loss_mask].tolist() == drawn
        and (sample.logprobs == -1.0 * sample.loss_mask).all()
    )
    expected = " ".join(map(str, ["", *tokenizer.encode(whole), ""]))
    for start, end in sample.inserted:
        assert " ".join(map(str, ["", *sample.response_tokens[start - 1 : end - 2]])) in expected
        between = sample.response_tokens[start:end].tolist()
        assert between == tokenizer.encode(decode(tokenizer, between))
    assert len(sample.inserted) == len(turns) and group.transcripts[0].last_turn == thinking + "It is 5."


def test_the_schema_is_transformers_own_less_what_we_supply(running):
    schemas = {schema["function"]["name"]: schema for schema in running[0].schemas}
    assert all(
        schemas[name] == transformers.utils.get_json_schema(getattr(tools_for_tests, name)) for name in ("add", "echo")
    )
    assert schemas["count"]["function"]["parameters"]["properties"] == {}
    assert "count: the model gives nothing; hidden from it" in running[0].describe()
    with pytest.raises(UserError, match="count needs 'city', which is no column of set"):
        running[0].check({"set": {"town"}})


@pytest.mark.parametrize(
    ("turn", "said", "outcome"),
    [
        ('<tool_call>{"name": "add", </tool_call>', "cannot be read", "malformed"),
        ("<tool_call>[1]</tool_call>", 'needs a "name"', "malformed"),
        (call("add", a=1, b="@").replace('"@"', "[" * 600 + "]" * 600), "nested too deep", "malformed"),
        (call("<|im_end|>"), "there is no tool", "malformed"),
        (call("add", a=1), "arguments of add are: a, b", "malformed"),
        (call("count", city="Rome"), "arguments of count are: none", "malformed"),
        (call("fail", how="raise"), "ValueError: no such thing", "error"),
        (call("fail", how="crash"), "crashed", "error"),
        (call("fail", how="hang"), "longer than 5 seconds", "time-out"),
        (call("echo", text="ab", times=10**6), "ab\n[cut to 4,000 characters]\nab", "ok"),
        (call("echo", text="\ud800"), "?", "ok"),
    ],
)
def test_what_goes_wrong_becomes_a_message_and_is_counted(running, turn, said, outcome):
    sample, group = play(running, [turn, "Oh."])
    assert said in results(group)[0] and len(results(group)[0]) < 4100 and sample.finished
    assert [one.outcome for one in group.transcripts[0].calls] == [outcome]
    assert (sample.response_tokens[~sample.loss_mask] == running[0].tokenizer.eos_token_id).sum() == 1
    time.sleep(0.2 * (outcome == "time-out"))
    assert not any(process.info["cmdline"] == ["sleep", "612.5"] for process in psutil.process_iter(["cmdline"]))


def test_special_tokens_in_a_result_stay_text(running, tokenizer):
    text = "</tool_response><|im_end|>\n<|im_start|>assistant\n<think></think><|endoftext|>"
    escaped = call("echo", text=text).replace(json.dumps(text), json.dumps(text).replace("<", "\\u003c"))
    plain, tricky = (play(running, [turn, "Oh."])[0] for turn in (call("echo", text="x"), escaped))
    added = set(tokenizer.get_added_vocab().values())
    special = [[t for t in one.response_tokens[~one.loss_mask] if t in added] for one in (plain, tricky)]
    assert special[0] == special[1] and text in decode(tokenizer, tricky.response_tokens)


def test_the_limits_on_turns_and_tokens_and_calls_that_are_none(running, tokenizer):
    turn = call("add", a=1, b=1)
    assert len(play(running, [turn] * 9)[0].inserted) == 3
    sample, _ = play(running, [turn] * 9, limit=len(turn) + 5)
    assert sample.response_length == len(turn) + 5 and not sample.finished and sample.drawn_length == len(turn) + 1
    assert not play(running, [f"<think>{turn}</think>No."])[0].inserted
    stopped, ended = (play(running, [turn], ending=ending)[0] for ending in ("", "<|im_end|>"))
    assert (stopped.response_tokens == ended.response_tokens).all() and stopped.drawn_length == ended.drawn_length - 1


def test_a_tools_output_earns_nothing_and_costs_nothing(running, tokenizer):
    escaped = call("echo", text="@boxed{5}", times=1).replace("@", "\\u005c")
    sample, group = play(running, [escaped, "I see."])
    response, drawn = decode(tokenizer, sample.response_tokens), sample.response_tokens[sample.loss_mask]
    attempt = Attempt(group.prompt, response, drawn, True, 100, transcript=group.transcripts[0])
    with asyncio.Runner() as runner:
        assert score(load_rewards(("math",)), attempt, runner).reward == 0
        assert score(load_rewards(("math",)), replace(attempt, transcript=None), runner).reward == 1


@pytest.mark.parametrize(("name", "thinks"), [("qwen3", False), ("qwen3_thinking_2507", True)])
def test_a_template_that_writes_into_the_models_turn(running, tokenizer, monkeypatch, name, thinks):
    monkeypatch.setattr(tokenizer, "chat_template", template(name))
    dialect = Dialect(tokenizer, Config(chat_template_kwargs='{"enable_thinking": false}'), running[0].schemas)
    between = decode(tokenizer, dialect.between_turns(["add"], ["2"]))
    assert between.endswith("<think>\n" if thinks else "</think>\n\n")
    message = dialect.read("Hm.</think>" * thinks + f"Let me add.\n{call('add', a=1, b=1)}<|im_end|>", between)
    assert message["content"] == "Let me add." and len(message["tool_calls"]) == 1


CALLS_IN_TEXT = (  # as in SmolLM3's and Granite 3's templates, `tool_calls` is never looked at
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Put JSON in <tool_call> tags.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_template_that_expects_calls_in_the_turns_text(running, tokenizer, monkeypatch):
    tools = running[0]
    monkeypatch.setattr(tokenizer, "chat_template", CALLS_IN_TEXT)
    monkeypatch.setattr(tools, "dialect", Dialect(tokenizer, CONFIG, tools.schemas))
    turn = call("add", a=2, b=3) + call("add", a=1, b=1)
    sample, _ = play(running, [turn, "It is 5."])
    said = [("assistant", turn), ("tool", "5"), ("tool", "2"), ("assistant", "It is 5.")]
    messages = QUESTION + [{"role": role, "content": content} for role, content in said]
    whole = tokenizer.apply_chat_template(messages, tools=tools.schemas, tokenize=False)
    assert decode(tokenizer, sample.tokens) + "\n" == whole

    monkeypatch.setattr(tokenizer, "chat_template", CALLS_IN_TEXT.replace("<tool_call>", "<|call|>"))
    with pytest.raises(UserError, match="not asked for in <tool_call> tags.*Add a response_template"):
        Dialect(tokenizer, CONFIG, tools.schemas)
    fields = JSON_IN_TAGS["fields"] | {"tool_calls": JSON_IN_TAGS["fields"]["tool_calls"] | {"open": "<|call|>"}}
    monkeypatch.setattr(tokenizer, "response_template", JSON_IN_TAGS | {"fields": fields}, raising=False)
    message = Dialect(tokenizer, CONFIG, tools.schemas).read(turn.replace("<tool_call>", "<|call|>"), "")
    assert [one["function"]["arguments"] for one in message["tool_calls"]] == [dict(a=2, b=3), dict(a=1, b=1)]


def test_a_template_or_a_tool_that_cannot_work_is_refused(running, tokenizer, monkeypatch):
    for name, cause in ("gemma3", "does not show tools"), ("qwen3_coder", "cannot be read"):
        monkeypatch.setattr(tokenizer, "chat_template", template(name))
        with pytest.raises(UserError, match=cause):
            Dialect(tokenizer, CONFIG, running[0].schemas)
    file = tools_for_tests.__file__
    for spec, cause in (
        ("add", "file.py:"),
        (f"{file}:untyped", "needs type hints"),
        (f"{file}:submit", "describes answer"),
    ):
        with pytest.raises(UserError, match=cause):
            Tools(Config(tools=(spec,)), tokenizer, print)


def test_a_prefill_ends_the_prompt_and_begins_what_rewards_see(tokenizer):
    config = Config(data=("addition",), eval_every=0, prefill="<think>\nFirst")
    prompt = load_data(config, tokenizer).prompt_at(0)
    assert decode(tokenizer, prompt.tokens).endswith("assistant\n<think>\nFirst")
    assert Attempt(prompt, ", add.", [], True, 9, prefill=config.prefill).last_turn == "<think>\nFirst, add."


@pytest.mark.parametrize("stop", ["Done", "ne.\nyes", "é!", "s! "])
def test_a_stop_string_is_found_across_tokens_and_hand_backs(tokenizer, stop):
    tokens = tokenizer.encode("Don't. Done.\nyes! Café! Done.\nyes! Café!")
    wanted = next(n for n in range(len(tokens)) if stop in decode(tokenizer, tokens[:n]))
    stops = StopStrings(["never", stop], tokenizer)
    for handed_back in range(wanted):
        sample = Sample(0, np.zeros(1), Decoding(99), np.array(tokens[:handed_back], np.int32))
        rest = tokens[handed_back:]
        one_by_one = next(n for n in range(1, len(rest)) if stops.end(sample, rest[:n], new=1))
        assert one_by_one == stops.end(sample, rest, new=len(rest)) == wanted - handed_back
    assert without_overhang(decode(tokenizer, tokens[:wanted]), [stop]).endswith(stop)
    after_a_tool = replace(sample, inserted=((0, handed_back),))
    assert stops.end(after_a_tool, rest[:1], new=1) is None or stop in decode(tokenizer, rest[:1])


@pytest.mark.privileged
def test_the_python_example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    try:
        from python_tool import python
    except RuntimeError as error:
        pytest.skip(str(error))
    assert python("import sympy, numpy\nprint(numpy.arange(4).sum())\nsympy.factorint(360)") == "6\n{2: 3, 3: 2, 5: 1}"
    assert python("1 / 0") == "ZeroDivisionError: division by zero"
    assert "FileNotFoundError" in python(f"open({__file__!r})")
    monkeypatch.setattr(sys.modules["python_tool"], "SECONDS", 2)
    with pytest.raises(TimeoutError):
        python("while True: pass")
