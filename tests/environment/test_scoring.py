"""Rewards, in real worker processes."""

import contextlib
import os
import queue
import signal
import socketserver
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from test_sources import load, user, write

from nanogrpo.config import Config
from nanogrpo.data.chat import opened_thinking
from nanogrpo.environment.reward_calls import Attempt, TrainerState
from nanogrpo.environment.scoring import Scorer, correctness_of
from nanogrpo.errors import UserError
from nanogrpo.sample import Prompt, Score

PROMPT = Prompt("a:0", np.zeros(1, np.int32), "Q?", "18", "a")
TOKENS = np.array([5, 6, 7], np.int32)
FUNCTIONS = """
import os, signal, subprocess, sys, time
import numpy as np

def evaluates(response):
    return eval(response)

def dies_once(response):
    if not os.path.exists(response):
        open(response, "w").close()
        os.kill(os.getpid(), 9)
    return 1

def stuck_in_c(path):
    open(path, "w").close()
    return sum(range(10**15))

def ours(response, answer, prompt, finished, response_tokens, level, hint, scale=1):
    assert (response, answer, prompt, finished, list(response_tokens)) == ("R", "72", "Q?", True, [5, 6, 7])
    return scale * level + (hint is None)

def trl_chat(prompts, completions, completion_ids, solution, **kwargs):
    assert prompts == [[{"role": "user", "content": "Q?"}]] and completion_ids == [[5, 6, 7]]
    assert completions == [[{"role": "assistant", "content": "R"}]] and solution == ["So \\\\boxed{72}"]
    kwargs["log_metric"]("seen", 1)
    return [2.0 if task == "math" else None for task in kwargs["task"]]

async def trl_text(completions, **kwargs):
    return [len(completion) if kwargs["prompts"] == ["Q?"] else None for completion in completions]

def trl_ids(completion_ids, **kwargs):
    return [float(len(ids)) for ids in completion_ids]

def trl_unbatched(completions):
    return 1.0

INFO = {"index": 3, "num_turns": 2, "rollout_reward_scores": {}}

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (data_source, solution_str, ground_truth, extra_info) == ("sums", "R", {"target": 7}, INFO)
    return {"score": 0.25, "pred": "text"}
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    return tmp_path / "mine.py"


def attempt(response, prompt=PROMPT, limit=1024, **more):
    return Attempt(prompt, opened_thinking(prompt.text) + response, TOKENS, 3, True, limit, **more)


@contextlib.contextmanager
def scorer(rewards, data=None, workers=1, **flags):
    """Yields a function from responses to their scores."""
    scores = queue.SimpleQueue()
    rewards = rewards if isinstance(rewards, dict) else {"a": tuple(rewards)}
    config = Config(reward_workers=workers, **flags)
    running = Scorer(config, rewards, lambda *pair: scores.put(pair))

    def score(*responses, prompt=PROMPT):
        for key, response in enumerate(responses):
            running.submit(key, attempt(response, prompt, config.max_new_tokens), [key])
        got = dict(scores.get(timeout=60) for _ in responses)
        return [got[key] for key in range(len(responses))]

    try:
        for source, columns in data.columns.items() if data else ():
            running.check(source, columns)
        yield score
    finally:
        running.pool.close()
    assert scores.empty()


def ends(pid):
    """Whether the process is gone, given ample time on a busy machine."""
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    os.kill(pid, signal.SIGKILL)
    return False


def test_each_response_is_scored_once_and_nothing_is_left(file):
    files = psutil.Process().num_fds()
    with scorer([f"{file}:evaluates"], workers=2) as score:
        assert [one.reward for one in score(*map(str, range(2000)))] == list(range(2000))
        pids = {int(one.reward) for one in score(*["time.sleep(0.01) or os.getpid()"] * 20)}
        assert score("'torch' in sys.modules")[0].reward == 0
    assert not any(map(psutil.pid_exists, pids)) and psutil.Process().num_fds() <= files


def test_rewards_combine_by_weight_and_are_reported_apart():
    with scorer(["math,weight=2", "format,weight=.5", "overlong,buffer=2"], max_new_tokens=4) as score:
        assert score("<think>a</think><answer>18</answer>", "\\boxed{\\frac{36}{2}}") == [
            Score(2.0, {"math": 1, "format": 1, "overlong": -0.5}),
            Score(1.5, {"math": 1, "format": 0, "overlong": -0.5}),
        ]
        opened = Prompt("a:1", TOKENS, "[assistant]<think>\n", "18", "a")
        thinking, done = score("Maybe \\boxed{18}", "a</think><answer>18</answer>", prompt=opened)
        assert (thinking.parts["math"], done.reward) == (0, 2.0)


def test_a_failure_is_never_a_number(file):
    errors = {
        "1 / 0": "ZeroDivisionError",
        "sys.exit(3)": "SystemExit",
        "None": "returned None",
        "float('nan')": "returned nan",
        "-np.inf": "returned -inf",
        "'1.0'": "returned '1.0'",
        "[1.0, 2.0]": "2 numbers",
        "1e308": "overflow",
        "os._exit(7)": "died twice on this response (exit status 7)",
    }
    with scorer([f"{file}:evaluates,weight=2"]) as score:
        for one, error in zip(score(*errors), errors.values()):
            assert one.reward is None and error in one.error
        assert [one.reward for one in score("True", "np.float32(0.25)", "np.bool_(0)")] == [2, 0.5, 0]


def test_after_more_hangs_than_workers_an_answer_is_still_scored(file, tmp_path):
    child = f"open({str(tmp_path / 'pid')!r}, 'w').write(str(subprocess.Popen(['sleep', '99']).pid)) and time.sleep(99)"
    with scorer([f"{file}:evaluates"], workers=2, reward_timeout=1) as score:
        *hung, normal = score(
            child, "sum(range(10**15))", "os.kill(os.getpid(), signal.SIGSTOP)", "time.sleep(99)", "1"
        )
        assert hung == [Score(None, error="scoring took longer than --reward-timeout 1")] * 4
        assert normal.reward == 1 and ends(int((tmp_path / "pid").read_text()))


def test_a_killed_workers_response_is_retried_and_start_up_is_not_timed(file, tmp_path):
    file.write_text(FUNCTIONS + "time.sleep(1.2)")
    with scorer([f"{file}:dies_once"], reward_timeout=1) as score:
        assert score(str(tmp_path / "died"))[0].reward == 1 and (tmp_path / "died").exists()


def test_strange_answers_are_wrong_and_print_nothing(capfd):
    strange = ["\\boxed{9^{9^{9^{9}}}}", "\\boxed{" * 10**5, "Answer: 1" + " " * 10**6 + "x", "\\boxed{1}, " * 10**5]
    with scorer(["math"]) as score:
        assert [one.reward for one in score(*strange, "\\boxed{\ud83d\0}", "\\boxed{18}")] == [0, 0, 0, 0, 0, 1]
    assert capfd.readouterr() == ("", "")


def test_our_convention_trls_and_verls(file, tmp_path):
    sources = {
        "ours": [{"question": "Q?", "answer": "So\n#### 72", "Level": 4, **hint} for hint in [{"hint": "h"}, {}]],
        "trl_chat": [{"prompt": [user("Q?")], "solution": "So \\boxed{72}", "task": task} for task in ["math", "code"]],
        "trl_text": [{"prompt": "Q?"}, {"prompt": "Other?"}],
        "trl_unbatched": [{"prompt": "Q?"}],
        "compute_score": [
            {
                "prompt": [user("Q?")],
                "data_source": "sums",
                "reward_model": {"ground_truth": {"target": 7}},
                "extra_info": {"index": 3},
            }
        ],
    }
    specs = {name: f"{write(tmp_path / f'{name}.jsonl', rows)},reward={file}:{name}" for name, rows in sources.items()}
    specs["trl_chat"] += f",reward={file}:trl_ids,reward_weight=10"
    data = load(*specs.values())
    with scorer(data.rewards | {"ours": (f"{file}:ours,scale=10",)}, data) as score:
        got = {name: [score("R", prompt=prompt)[0] for prompt in prompts] for name, prompts in data.train.items()}
    assert got["ours"] == [Score(40, {"ours": 40}), Score(41, {"ours": 41})]
    assert got["trl_chat"] == [Score(32, {"trl_chat": 2, "trl_ids": 3}), Score(30, {"trl_ids": 3})]
    assert got["trl_text"][0].reward == 1 and got["trl_text"][1].reward is None
    assert "a list" in got["trl_unbatched"][0].error
    assert got["compute_score"] == [Score(0.25, {"compute_score": 0.25})]


@pytest.mark.parametrize(
    ("source", "spec", "message"),
    [
        ("", "maths", "no reward 'maths'.*math, choice"),
        ("", "{file}x.py:f", "no Python file"),
        ("def g(): ...", "{file}:f", r"no function 'f' \(it has: g\)"),
        ("\nimport absent_module", "{file}:f", r"ModuleNotFoundError.*absent_module.*mine.py, line 2"),
        ("def f(:", "{file}:f", "SyntaxError.*line 1"),
        ("import os; os._exit(1)", "{file}:f", "failed while importing"),
        ("def f(response, tests): ...", "{file}:f", "needs 'tests', which a cannot supply"),
        ("def f(response, answer): ...", "{file}:f", "needs 'answer'"),
        ("def f(completions, solution, **more): ...", "{file}:f", "needs 'solution'"),
        ("", "format,weight=heavy", "finite number"),
        ("", "format,wieght=2", "no parameter wieght"),
    ],
)
def test_a_mistake_is_found_before_training(file, tmp_path, capfd, source, spec, message):
    file.write_text(source)
    data = load(write(tmp_path / "a.jsonl", [{"prompt": "Q?"}]), reward=(spec.format(file=file),))
    with pytest.raises(UserError, match=message), scorer(data.rewards, data):
        pass
    assert capfd.readouterr() == ("", "")


def test_a_broken_grader_stops_the_run_instead_of_scoring_0(tmp_path, monkeypatch):
    (tmp_path / "math_verify.py").write_text("LatexExtractionConfig = parse = verify = lambda *a, **k: []")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UserError, match="math-verify"), scorer(["math"]):
        pass


def test_workers_outlive_the_jobs_signals(file):
    with scorer([f"{file}:evaluates"]) as score:
        pid = int(score("os.getpid()")[0].reward)
        os.kill(pid, signal.SIGINT)
        os.kill(pid, signal.SIGTERM)
        assert score("time.sleep(0.1) or os.getpid()")[0].reward == pid


def test_a_worker_stuck_in_c_ends_with_its_owner(file, tmp_path):
    script = f"""if True:
        import os, time, numpy as np
        from nanogrpo.config import Config
        from nanogrpo.environment.scoring import Attempt, Scorer
        from nanogrpo.sample import Prompt
        scorer = Scorer(Config(reward_workers=1), dict(a=("{file}:evaluates",)), print)
        prompt, tokens = Prompt("0", np.zeros(1), "", None, "a"), np.zeros(1, bool)
        scorer.submit(0, Attempt(prompt, "stuck_in_c('{tmp_path}/stuck')", tokens, 1, True, 9), [0])
        while not os.path.exists("{tmp_path}/stuck"):
            time.sleep(0.05)
        print(flush=True)
        time.sleep(60)"""
    with subprocess.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[2], stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        started = psutil.Process(owner.pid).children(recursive=True)
        owner.kill()
    assert [ends(process.pid) for process in started] == [True, True]


def test_every_function_sees_the_thinking_that_the_template_opened(file):
    file.write_text("""
def ours(response): return response == "<think>\\nR"
def trl(completions): return [text == "<think>\\nR" for text in completions]
def verl(solution_str): return solution_str == "<think>\\nR"
""")
    with scorer([f"{file}:{name}" for name in ("ours", "trl", "verl")]) as score:
        assert score("R", prompt=Prompt("a:1", TOKENS, "[assistant]<think>\n", "18", "a"))[0].reward == 3
        assert score("R", prompt=Prompt("a:1", TOKENS, "<think>\n\n</think>\n\n", "18", "a"))[0].reward == 0


def test_a_forked_child_that_comes_back_gives_no_score(file):
    file.write_text("""
import os
def forks(response):
    if child := os.fork():
        os.waitpid(child, 0)
        return int(response)
    if int(response) % 2:
        raise ValueError("the code under test failed")
    return -1
""")
    with scorer([f"{file}:forks"]) as score:
        assert [one.reward for one in score(*map(str, range(40)))] == list(range(40))


def test_a_new_worker_runs_the_code_of_the_runs_start(file, tmp_path):
    file.write_text("""
import os, early
def mine(response):
    import late
    return os._exit(1) if response == "die" else 100 + early.VALUE + late.VALUE
""")
    for name, value in ("early", 10), ("late", 1):
        (tmp_path / f"{name}.py").write_text(f"VALUE = {value}")
    with scorer([f"{file}:mine"]) as score:
        for name in "mine", "early", "late":
            (tmp_path / f"{name}.py").write_text("VALUE = 7000\ndef mine(response): return 0")
        assert [one.reward for one in score("a", "die", "a")] == [111, None, 111]


def test_modules_packages_factories_and_spawned_pools(tmp_path, monkeypatch):
    files = {
        "src/pkg/__init__.py": "ONE = 1",
        "src/pkg/deep/__init__.py": "",
        "src/pkg/deep/scores.py": "from .. import ONE\ndef relative(response): return ONE",
        "loose.v2/helper.py": "TWO = 2",
        "loose.v2/scores.py": "def lazy(response):\n    from .helper import TWO\n    return TWO",
        "here/mod.py": "def by_module(response): return 3",
        "own/json.py": """
def get_scaled(scale):
    return lambda completions, **_: [scale] * len(completions)
class Judge:
    def __init__(self, value=5): self.value = value
    async def __call__(self, response): return self.value
def make():
    return Judge(6)
""",
        "other/spawning.py": """
import multiprocessing
def seven(_): return 7
def spawns(response):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(seven, [0])
""",
    }
    for name, source in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    specs = ["src/pkg/deep/scores.py:relative", "loose.v2/scores.py:lazy", "here.mod:by_module"]
    specs += ["own/json.py:get_scaled,scale=4", "own/json.py:Judge", "own/json.py:make()", "other/spawning.py:spawns"]
    with scorer(specs) as score:
        [one] = score("R")
        assert (one.error, list(one.parts.values())) == (None, [1, 2, 3, 4, 5, 6, 7])


def test_a_trl_function_gets_its_group_in_order_and_in_the_form_that_it_takes(file):
    file.write_text("""
def place(completions, prompts, trainer_state, log_metric, log_extra, **_):
    assert completions[0][0]["role"] == "assistant" and prompts == [[{"role": "user", "content": "Q?"}]] * 3
    log_metric("step", trainer_state.global_step)
    log_extra("text", [completion[0]["content"] for completion in completions])
    return list(range(len(completions)))
def either(completions):
    return [isinstance(completion, str) for completion in completions]
def swallows(completions: list[list[dict[str, str]]]):
    return [float(isinstance(completion, list)) for completion in completions]
def verl(solution_str, extra_info):
    return {"score": extra_info["num_turns"], "acc": True, "pred": solution_str}
""")
    scores = queue.SimpleQueue()
    specs = tuple(f"{file}:{name}" for name in ("place", "either", "swallows", "verl"))
    running = Scorer(Config(reward_workers=2), {"a": specs}, lambda *pair: scores.put(pair))
    with contextlib.closing(running.pool):
        for key in 2, 5, 0, 4, 3, 1:  # two groups, whose responses end in no order
            group = [0, 1, 2] if key < 3 else [3, 4, 5]
            running.submit(key, attempt(f"R{key}", trainer_state=TrainerState(7)), group)
        got = dict(scores.get(timeout=60) for _ in range(6))
    assert [got[key].parts for key in range(6)] == [dict(place=n % 3, either=1, swallows=1, verl=2) for n in range(6)]
    assert got[4].metrics == {"place/step": 7, "verl/acc": 1} and got[4].extra == {
        "place/text": "R4",
        "verl/pred": "R4",
    }


def test_a_slow_judge_has_many_calls_in_flight_and_a_hung_call_fails_alone(file):
    class Judge(socketserver.StreamRequestHandler):
        def handle(self):
            text = self.rfile.readline()
            in_flight.append(text)
            counts.append(len(in_flight))
            time.sleep(2)
            in_flight.remove(text)
            self.wfile.write(text)

    in_flight, counts = [], []
    socketserver.ThreadingTCPServer.request_queue_size = 128
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Judge) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        file.write_text(f"""
import asyncio, time
async def judge(response):
    if response == "waits":
        await asyncio.sleep(99)
    if response == "blocks":
        time.sleep(99)
    if response.startswith("quick"):
        return await asyncio.sleep(0.1, 1)
    reader, writer = await asyncio.open_connection(*{server.server_address})
    writer.write(response.encode() + b"\\n")
    return float(await reader.readline())
""")
        with scorer([f"{file}:judge"], workers=Config.reward_workers) as score:
            assert [one.reward for one in score(*map(str, range(100)))] == list(range(100))
        server.shutdown()
    print(f"{max(counts)} calls in flight")
    assert 32 <= max(counts) <= Config.reward_workers * Config.reward_concurrency
    with scorer([f"{file}:judge"], reward_timeout=1) as score:
        for hang in "waits", "blocks":
            before, hung, after = score("quick", hang, "quick")
            assert (before.reward, after.reward) == (1, 1) and "--reward-timeout 1" in hung.error


def test_sharing_a_worker_costs_an_async_call_nothing(file):
    file.write_text("""
import asyncio, time
ONE_AT_A_TIME = asyncio.Semaphore(1)
def plain(response):
    return time.sleep(0.2) or 1
async def judge(response):
    for _ in range(20):
        await asyncio.sleep(0.001)
    return 1
async def serial(response):
    async with ONE_AT_A_TIME:
        return await asyncio.sleep(0.2, 1)
async def wordy(completions, log_extra):
    for column in range(200):
        log_extra(column, [completion + str(column) for completion in completions])
    return [1]
""")
    for names in ["plain", "judge"], ["serial"]:
        with scorer([f"{file}:{name}" for name in names], reward_timeout=1) as score:
            assert [one.error for one in score(*"abcdefghij")] == [None] * 10
    with scorer([f"{file}:wordy"], reward_timeout=999) as score:  # both ways, more than a socket holds
        assert {one.reward for one in score(*["x" * 10**6] * 20)} == {1}


def test_an_empty_response_does_not_turn_text_into_messages(file):
    file.write_text("def ends_well(completions): return [text[-1] == '.' for text in completions]")
    with scorer([f"{file}:ends_well"]) as score:
        assert [one.reward for one in score("", "Yes.")] == [None, 1]


def test_which_of_several_functions_says_what_is_right():
    def among(*names):
        return correctness_of([SimpleNamespace(name=name.strip("!"), is_correctness="!" in name) for name in names])

    assert among("mine") == "mine" and among("accuracy", "overlong", "math") == "math"
    assert among("math", "passes_tests!") == "passes_tests"
    assert among("correct_language", "passes_tests") is None and among("math", "choice") is None


def test_a_plain_reward_may_run_a_loop_of_its_own_and_use_signals(file):
    file.write_text("""
import asyncio, signal
asyncio.run(asyncio.sleep(0))
def mine(response):
    signal.signal(signal.SIGALRM, print)
    return asyncio.run(asyncio.sleep(0, 1))
""")
    with scorer([f"{file}:mine"]) as score:
        assert [one.reward for one in score("a", "b")] == [1, 1]


def test_too_few_file_descriptors_are_named(monkeypatch):
    def refuse(*_, **__):
        raise OSError(24, "Too many open files")

    monkeypatch.setattr(subprocess, "Popen", refuse)
    with pytest.raises(UserError, match="cannot start a worker.*Too many open files"), scorer(["format"]):
        pass
