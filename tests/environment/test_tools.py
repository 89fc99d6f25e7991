"""Tool turns with a scripted model, against the publishers' chat templates. And stop strings."""

import contextlib
import importlib.util
import json
import os
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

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
from nanogrpo.environment.dialect import JSON_IN_TAGS, Dialect
from nanogrpo.environment.episode import UsersCode
from nanogrpo.errors import UserError
from nanogrpo.sample import Decoding, Sample, Setup
from nanogrpo.sampler import StopStrings
from scripted import QUESTION, Stage, letter_by_letter, play_here

NAMES = "add", "echo", "count", "fail"
CONFIG = Config(tools=tuple(f"{tools_for_tests.__file__}:{name}" for name in NAMES), tool_timeout=5, max_turns=3)


def templates():
    spec = importlib.util.find_spec("trl") or pytest.skip("needs trl")
    return Path(spec.origin).with_name("chat_templates")


def template(name):
    return (templates() / f"{name}.jinja").read_text()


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
    """The tools, in this process."""
    schemas = UsersCode(Setup(CONFIG.tools)).schemas
    return SimpleNamespace(tokenizer=tokenizer, eos_ids=[tokenizer.eos_token_id], schemas=schemas)


@pytest.fixture(scope="module")
def stage(tokenizer):
    with Stage(CONFIG, tokenizer) as started:
        first = started.episodes.pool.workers[0].process
        yield started
    assert first.poll() is not None


def dialect_of(running, tokenizer, config=CONFIG):
    return Dialect(tokenizer, config, running.schemas, [tokenizer.eos_token_id])


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def play(running, turns, **options):
    return play_here(CONFIG, running.tokenizer, turns, eos_ids=running.eos_ids, **options)


def results(transcript):
    return [message["content"] for message in transcript.last.messages if message["role"] == "tool"]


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
    sample, transcript = play(running, [*turns, thinking + "It is 5."])

    messages = list(QUESTION)
    for calls in SCRIPTS[script]:
        made = [{"function": {"name": tool, "arguments": given}} for tool, given, _ in calls]
        messages += [{"role": "assistant", "content": thinking, "tool_calls": made}]
        messages += [{"role": "tool", "content": result} for *_, result in calls]
    messages += [{"role": "assistant", "content": thinking + "It is 5."}]
    whole = tokenizer.apply_chat_template(messages, tools=running.schemas, tokenize=False)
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
    assert len(sample.inserted) == len(turns) and transcript.turns[-1].text == thinking + "It is 5."


def test_the_schema_is_transformers_own_less_what_we_supply(running, stage):
    schemas = {schema["function"]["name"]: schema for schema in running.schemas}
    assert all(
        schemas[name] == transformers.utils.get_json_schema(getattr(tools_for_tests, name)) for name in ("add", "echo")
    )
    assert schemas["count"]["function"]["parameters"]["properties"] == {}
    assert "count: the model gives nothing; hidden from it" in stage.program.description
    with pytest.raises(UserError, match="count needs 'city', which is no column of set"):
        stage.episodes.add_source("set", Setup(CONFIG.tools), {"town"}, (), stage.scorer)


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
        (call("fail", how="hang"), "longer than 5 seconds", "time-out"),
        (call("echo", text="ab", times=10**6), "ab\n[cut to 4,000 characters]\nab", "ok"),
        (call("echo", text="\ud800"), "?", "ok"),
    ],
)
def test_what_goes_wrong_becomes_a_message_and_is_counted(running, stage, turn, said, outcome):
    sample, transcript, _ = stage.play([turn, "Oh."])
    assert said in results(transcript)[0] and len(results(transcript)[0]) < 4100 and sample.finished
    assert [one.outcome for one in transcript.calls] == [outcome]
    assert (sample.response_tokens[~sample.loss_mask] == running.tokenizer.eos_token_id).sum() == 1
    time.sleep(0.2 * (outcome == "time-out"))
    assert not any(process.info["cmdline"] == ["sleep", "612.5"] for process in psutil.process_iter(["cmdline"]))


def test_the_files_of_a_run_are_the_tools_and_the_rewards_with_what_they_import(tokenizer, tmp_path):
    (tmp_path / "tool.py").write_text('import index\ndef look():\n    """Look."""')
    (tmp_path / "reward.py").write_text("import grader\ndef mine(response): ...")
    for name in "index", "grader", "unused":
        (tmp_path / f"{name}.py").touch()
    config = Config(tools=(f"{tmp_path}/tool.py:look",), reward_workers=1)
    with Stage(config, tokenizer, [f"{tmp_path}/reward.py:mine"]) as stage:
        files = stage.scorer.pool.users_files + stage.episodes.pool.users_files
    assert [file.stem for file in files] == ["grader", "reward", "index", "tool"]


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


def test_a_tools_output_earns_nothing_but_fills_the_answer(tokenizer, tmp_path):
    (tmp_path / "mine.py").write_text("""
def drawn(response_tokens): return len(response_tokens)
def ours(response): return "boxed{5}" in response.replace("u005cboxed", "")
def trl(completions): return [ours(one) for one in completions]
def verl(solution_str): return ours(solution_str) and "<|im_end|>" not in solution_str
""")
    specs = ["math", "overlong", "overlong,buffer=900"]
    specs += [f"{tmp_path}/mine.py:{name}" for name in ("drawn", "ours", "trl", "verl")]
    with Stage(replace(CONFIG, reward_workers=1), tokenizer, specs, ["city", "answer"]) as stage:
        parts = stage.play([call("echo", text="@boxed{5}", times=1).replace("@", "\\u005c"), "I see."])[2].parts
        assert [parts[name] for name in ("math", "ours", "trl", "verl")] == [0, 0, 0, 1]
        assert stage.play([call("add", a=1, b=1), "\\boxed{5}"])[2].parts["math"] == 1
        turn = call("echo", text="7", times=3000)
        expected = {"math": 0, "overlong": -1, "overlong-2": -1, "drawn": len(turn) + 1}
        assert stage.play([turn], limit=1000)[2].parts.items() >= expected.items()
        sample, _, score = stage.play([call("echo", text="7", times=750), "So."], limit=1000)
        assert sample.finished and score.parts["overlong"] == (800 - sample.response_length) / 200 < 0


@pytest.mark.parametrize(("name", "thinks"), [("qwen3", False), ("qwen3_thinking_2507", True)])
def test_a_template_that_writes_into_the_models_turn(running, tokenizer, monkeypatch, name, thinks):
    monkeypatch.setattr(tokenizer, "chat_template", template(name))
    dialect = dialect_of(running, tokenizer, Config(chat_template_kwargs='{"enable_thinking": false}'))
    said = [dialect.read(call("add", a=1, b=1), ""), {"role": "tool", "name": "add", "content": "2"}]
    between = decode(tokenizer, dialect.between_turns(QUESTION, said, is_closed=False))
    assert between.endswith("<think>\n" if thinks else "</think>\n\n")
    message = dialect.read("Hm.</think>" * thinks + f"Let me add.\n{call('add', a=1, b=1)}", between)
    assert message["content"] == "Let me add." and len(message["tool_calls"]) == 1


CALLS_IN_TEXT = (  # as in SmolLM3's and Granite 3's templates, `tool_calls` is never looked at
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }} Put JSON in <tool_call> tags.<|im_end|>\n{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_template_that_expects_calls_in_the_turns_text(running, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", CALLS_IN_TEXT)
    turn = call("add", a=2, b=3) + call("add", a=1, b=1)
    sample, _ = play(running, [turn, "It is 5."])
    said = [("assistant", turn), ("tool", "5"), ("tool", "2"), ("assistant", "It is 5.")]
    messages = QUESTION + [{"role": role, "content": content} for role, content in said]
    whole = tokenizer.apply_chat_template(messages, tools=running.schemas, tokenize=False)
    assert decode(tokenizer, sample.tokens) + "\n" == whole

    monkeypatch.setattr(tokenizer, "chat_template", CALLS_IN_TEXT.replace("<tool_call>", "<|call|>"))
    with pytest.raises(UserError, match="not asked for in <tool_call> tags.*Add a response_template"):
        dialect_of(running, tokenizer)
    fields = JSON_IN_TAGS["fields"] | {"tool_calls": JSON_IN_TAGS["fields"]["tool_calls"] | {"open": "<|call|>"}}
    monkeypatch.setattr(tokenizer, "response_template", JSON_IN_TAGS | {"fields": fields}, raising=False)
    message = dialect_of(running, tokenizer).read(turn.replace("<tool_call>", "<|call|>"), "")
    assert [one["function"]["arguments"] for one in message["tool_calls"]] == [dict(a=2, b=3), dict(a=1, b=1)]


def test_a_template_or_a_tool_that_cannot_work_is_refused(running, tokenizer, monkeypatch):
    for name, cause in ("gemma3", "does not show tools"), ("lfm2_2_5", "cannot be read"):
        monkeypatch.setattr(tokenizer, "chat_template", template(name))
        with pytest.raises(UserError, match=cause):
            dialect_of(running, tokenizer)
    file = tools_for_tests.__file__
    for spec, cause in (
        ("add", "file.py:"),
        (f"{file}:untyped", "needs type hints"),
        (f"{file}:submit", "describes answer"),
        (f"{file}:bracketed", r"Write 'query:' for 'query \(str\):', without the type in brackets"),
        (f"{file}:Tally", "is a class. Give it as --env"),
    ):
        with pytest.raises(UserError, match=cause):
            UsersCode(Setup((spec,)))


# What their models' generation_config.json stop at. Any other template is given the tokenizer's own EOS, </s>.
ENDS = "<|im_end|> <|eot_id|> <|eot|> <|call|> <|observation|> <|tool_response> <turn|> </assistant> </s>".split()
ENDS += ["<｜end▁of▁sentence｜>", "<|content_model_end_sampling|>"]
THINKING = dict.fromkeys(["reasoning_content", "thinking"], "Hm.")


def by_byte(chat_template, **more):
    bpe = Tokenizer(models.BPE({one: id for id, one in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    bpe.add_special_tokens([*ENDS, "<think>", "</think>", "<tool_call>", "<|tool_call>", "<|channel>", "<channel|>"])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token="<s>", eos_token="</s>", chat_template=chat_template, **more
    )


@contextlib.contextmanager
def speaking(running, tokenizer):
    with pytest.MonkeyPatch.context() as patch:
        eos_ids = tokenizer.convert_tokens_to_ids(ENDS)
        Dialect(tokenizer, CONFIG, running.schemas, eos_ids)
        patch.setattr(running, "tokenizer", tokenizer)
        patch.setattr(running, "eos_ids", eos_ids)
        yield


def between(tokenizer, sample):
    return [decode(tokenizer, sample.response_tokens[start:end]) for start, end in sample.inserted]


def two_turns(tokenizer, schemas, question):
    """By apply_chat_template alone: what the model would write in each, the token that ends it, and what follows."""

    def render(messages):
        return tokenizer.apply_chat_template(messages, tools=schemas, add_generation_prompt=True, tokenize=False)

    messages = list(question)
    for word, id in ("alpha", "k7Qp2Xv9b"), ("omega", "Zz0Yy1Xx2"):
        before = render(messages).split("alphaalpha")[-1]  # earlier thinking may be dropped later
        made = {"id": id, "type": "function", "function": {"name": "echo", "arguments": {"text": word, "times": 2}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [made], **THINKING}]
        messages += [{"role": "tool", "tool_call_id": id, "name": "echo", "content": word * 2}]
        if render(messages).count(word) == 2:  # it expects the call in the turn's text
            messages[-2] = {"role": "assistant", "content": call("echo", text=word, times=2)}
        whole = render(messages).split("alphaalpha")[-1] if word == "omega" else render(messages)
        at, end = min((whole.index(one, whole.index(word)), one) for one in ENDS if one in whole[whole.index(word) :])
        start = len(decode(tokenizer, os.path.commonprefix([tokenizer.encode(before), tokenizer.encode(whole)])))
        closes_thinking = "</think>" * (before.rstrip().endswith("<think>") and "</think>" not in whole[start:at])
        yield closes_thinking + whole[start:at], end, whole[at + len(end) :]


def test_every_template_of_trls_gives_its_own_text_between_turns_or_is_refused_with_the_cause(running):
    from trl.chat_template_utils import add_response_schema

    schemas = running.schemas
    question = [{"role": "system", "content": "Be brief. /no_think"}, *QUESTION]
    tokenizer = by_byte("")
    taken, refused = set(), set()
    for file in sorted(templates().glob("*.jinja")):
        tokenizer.chat_template, tokenizer.response_template = file.read_text(), None
        if "tool" not in tokenizer.chat_template:
            continue
        if not file.stem.startswith(("qwen", "nemotron")):  # these need nothing added
            with contextlib.suppress(ValueError):
                add_response_schema(tokenizer)
        try:
            with speaking(running, tokenizer):
                turns, [end, _], expected = zip(*two_turns(tokenizer, schemas, question))
                sample, transcript = play(running, turns, ending=end, question=question)
        except UserError as error:
            refused.add(file.stem)
            if "does not show tools." in str(error):
                assert "Say it again" not in tokenizer.apply_chat_template(QUESTION, tools=schemas, tokenize=False)
            elif "fails on a tool call" in str(error):
                with pytest.raises(type(error.__cause__)):
                    list(two_turns(tokenizer, schemas, QUESTION))
            else:
                assert "Add a response_template" in str(error) and not tokenizer.response_template, file.stem
            continue
        taken.add(file.stem)
        assert between(tokenizer, sample) == list(expected), file.stem
        assert results(transcript) == ["alphaalpha", "omegaomega"], file.stem
    print(f"{len(taken)} taken; {len(refused)} refused: {sorted(refused)}")
    assert {"qwen3_coder", "qwen3_6", "nemotron_3_nano", "llama3_1", "gptoss", "glm5", "gemma4"} <= taken


OWN_CONVERSATION = (  # what follows a call depends on all that came before it
    "{{ tools | tojson }}{% for turn in messages %}<{{ turn.role }} {{ loop.index }}>"
    "{% for call in turn.tool_calls or [] %}{{ raise_exception('a bad id') if ' ' in call.id else '' }}"
    "<call {{ call.id }}>{{ call.function | tojson }}</call>{% endfor %}"
    "{% if turn.role == 'tool' %}{{ turn.tool_call_id }} of {{ loop.previtem.tool_calls[0].function.arguments }}: "
    "{% endif %}{{ turn.content }}{{ '</s>' if loop.last and not add_generation_prompt else '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant {{ messages[0].content }}>{% endif %}"
)
WITH_IDS = JSON_IN_TAGS | {
    "fields": {
        "tool_calls": {
            "open_pattern": "<call (?P<id>.*?)>(?={)",
            "close": "</call>",
            "repeats": True,
            "content": "json",
            "transform": {"id": "{id}", "function": "{content}"},
        }
    }
}


def test_the_text_between_turns_is_for_the_samples_own_system_turn_calls_and_ids(running):
    tokenizer = by_byte(OWN_CONVERSATION, response_template=WITH_IDS)
    made = '<call %s>{"name": "add", "arguments": {"a": %d, "b": 1}}</call>'
    question = [{"role": "system", "content": "terse"}, *QUESTION]
    with speaking(running, tokenizer):
        sample, _ = play(running, [made % ("a b", 1), made % ("x7", 2), made % ("</s>", 3)], question=question)
    assert between(tokenizer, sample) == [
        "<tool 4>call00000 of {}: Error: the tool call cannot be read: a bad id<|im_end|><assistant terse>",
        "<tool 6>x7 of {'a': 2, 'b': 1}: 3<|im_end|><assistant terse>",
        "<tool 8></s> of {'a': 3, 'b': 1}: 4<|im_end|><assistant terse>",
    ]
    assert tokenizer.eos_token_id not in sample.response_tokens


def test_a_prompt_keeps_the_conversation_that_was_rendered(tokenizer):
    prompt = load_data(Config(data=("addition",), eval_every=0, system_prompt="Be brief."), tokenizer).prompt_at(0)
    assert tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, tokenize=False) == prompt.text


def xml_call(name, **arguments):
    given = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in arguments.items())
    return f"<tool_call>\n<function={name}>\n{given}</function>\n</tool_call>"


@pytest.mark.parametrize(("name", "write"), [("qwen3", call), ("qwen3_coder", xml_call)])
def test_an_argument_arrives_as_it_was_written(running, name, write):
    texts = ["a </tool_call> b", '\\"</tool_call>\\', "<tool_call><think>", "a</parameter>b", "\n  indented\n", "007"]
    texts += ["<|im_end|>", "nanogrpo-mark", "a", "b", ""]
    tokenizer = by_byte(template(name))
    with speaking(running, tokenizer):
        _, transcript = play(
            running, ['He said "go. ' + "\n".join(write("echo", text=text, times=2) for text in texts)]
        )
        assert results(transcript) == [text * 2 for text in texts]
        whole = write("echo", text="x", times=2)
        for broken in whole[:-25], whole.replace("times", "times>", 1).replace("</parameter>", ""), "<tool_call>echo":
            assert [one.outcome for one in play(running, [broken])[1].calls] == ["malformed"]


def test_a_result_that_the_template_trims_is_still_found(running):
    tokenizer = by_byte(CALLS_IN_TEXT.replace("turn.content", "turn.content | trim"))
    for text in " a", " b", " ", "":
        with speaking(running, tokenizer):
            sample, _ = play(running, [call("echo", text=text)])
        assert between(tokenizer, sample) == [f"\n<|im_start|>tool\n{text.strip()}<|im_end|>\n<|im_start|>assistant\n"]


def test_a_template_that_takes_one_call_at_a_time_says_so_to_the_model(running):
    one_only = "{% for turn in messages if (turn.tool_calls or [])[1:] %}{{ raise_exception('only one') }}{% endfor %}"
    with speaking(running, by_byte(one_only + template("qwen3"))):
        _, transcript = play(running, [call("add", a=1, b=1) * 2, call("add", a=1, b=1)])
    assert results(transcript) == ["Error: the tool call cannot be read: only one", "2"]


def test_a_prefill_ends_the_prompt_and_begins_what_rewards_see(tokenizer):
    config = Config(data=("addition",), eval_every=0, prefill="<think>\nFirst")
    prompt = load_data(config, tokenizer).prompt_at(0)
    assert decode(tokenizer, prompt.tokens).endswith("assistant\n<think>\nFirst")
    _, transcript = play_here(replace(CONFIG, prefill=config.prefill), tokenizer, [", add."])
    assert transcript.turns[-1].text == "<think>\nFirst, add."


@pytest.mark.parametrize("stop", ["Done", "ne.\nyes", "é!", "s! "])
def test_a_stop_string_is_found_across_tokens_and_hand_backs(tokenizer, stop):
    tokens = tokenizer.encode("Don't. Done.\nyes! Café! Done.\nyes! Café!")
    wanted = next(n for n in range(len(tokens)) if stop in decode(tokenizer, tokens[:n]))
    stops = StopStrings(["never", stop], tokenizer)
    for partial_rollouts in range(wanted):
        sample = Sample(0, np.zeros(1), Decoding(99), np.array(tokens[:partial_rollouts], np.int32))
        rest = tokens[partial_rollouts:]
        one_by_one = next(n for n in range(1, len(rest)) if stops.end(sample, rest[:n], new=1))
        assert one_by_one == stops.end(sample, rest, new=len(rest)) == wanted - partial_rollouts
    assert without_overhang(decode(tokenizer, tokens[:wanted]), [stop]).endswith(stop)
    after_a_tool = replace(sample, prompt_tokens=sample.tokens, response_tokens=sample.response_tokens[:0])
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
