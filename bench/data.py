"""How fast prompts load and responses are scored. Run from the project's root: python -m bench.data

Loading is measured in a fresh process for each file, so that the peak memory is that load's own.
"""

import argparse
import gc
import json
import os
import queue
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import psutil

from nanogrpo.config import Config
from nanogrpo.data.readers import MAX_ROW_CHARS
from nanogrpo.data.sources import load_data
from nanogrpo.environment.reward_calls import Attempt
from nanogrpo.environment.scoring import Scorer
from nanogrpo.errors import UserError
from nanogrpo.sample import Prompt, Score

WORDS = "the of a number find each sum triangle has points if then what is how many total integer such that".split()
THINKING = "<think>" + "So $x^{2} + \\frac{1}{3} = y$, and let me check that again. " * 500 + "</think>"  # 30 kB
STRANGE = {
    "a tower of powers": "\\boxed{9^{9^{9^{9^{9}}}}}",
    "a huge factorial": "\\boxed{(10^{9})!}",
    "400 nested brackets": "\\boxed{" + "(" * 400 + "1" + ")" * 400 + "}",
    "a hard integral": "\\boxed{\\int_0^1 \\frac{\\sin(x^x)}{\\ln(1+e^{x^3})} dx}",
    "a million digits": "\\boxed{" + "7" * 10**6 + "}",
    "100,000 open boxes": "\\boxed{" * 10**5,
    "100,000 listed boxes": "\\boxed{1}, " * 10**5,
    "100,000 answer lines": "Answer: \n" * 10**5,
    "a million spaces": "Answer: 1" + " " * 10**6 + "x",
}


def write_prompts(path: Path, count: int) -> None:
    """verl's layout, with questions of about 500 characters, as long as those of DAPO-Math."""
    rng = random.Random(0)
    with path.open("w") as file:
        for index in range(count):
            question = " ".join(rng.choice(WORDS) if n % 8 else str(rng.randrange(999)) for n in range(110))
            row = {"data_source": "bench", "prompt": [{"role": "user", "content": question}]}
            print(json.dumps(row | {"reward_model": {"ground_truth": str(index)}}), file=file)


def load(model: str, path: str, max_prompt_tokens: int) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    gc.freeze()  # as train.py does
    before = psutil.Process().memory_info().rss / 2**20
    start = time.perf_counter()
    cpu = time.process_time()
    try:
        data = load_data(Config(data=(path,), max_prompt_tokens=max_prompt_tokens), tokenizer)
    except UserError as error:
        print(f"refused in {time.perf_counter() - start:.2f} s: {error}")
        return
    seconds = time.perf_counter() - start
    cpu = time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    start = time.perf_counter()
    for position in range(1000):
        data.prompt_at(position)
    print(
        f"{data.epoch_size:>7,} prompts, {Path(path).suffix}, limit {max_prompt_tokens}: {seconds:.1f} s ({cpu:.1f} s "
        f"of CPU), peak {peak:.0f} MiB ({before:.0f} before loading), {time.perf_counter() - start:.2f} ms a draw"
    )


def loading(model: str, folder: Path) -> None:
    import pyarrow.json
    import pyarrow.parquet

    small, large, parquet, wide = (folder / name for name in ("a.jsonl", "b.jsonl", "b.parquet", "wide.jsonl"))
    write_prompts(small, 20_000)
    write_prompts(large, 200_000)
    reader = pyarrow.json.open_json(large)
    with pyarrow.parquet.ParquetWriter(parquet, reader.schema) as writer:
        for batch in reader:
            writer.write_batch(batch)
    wide.write_text(json.dumps({"prompt": "x" * 4 * MAX_ROW_CHARS, "answer": "1"}))
    # Under a limit of 256 tokens, every one of these prompts must be tokenized to see whether it fits.
    for path, limit in [(small, 1024), (large, 1024), (parquet, 1024), (small, 256), (large, 256), (wide, 1024)]:
        command = [sys.executable, "-m", "bench.data", "--model", model, "--load", str(path), "--limit", str(limit)]
        subprocess.run(command, check=True, timeout=600)


def scoring() -> None:
    scores: queue.SimpleQueue[Score] = queue.SimpleQueue()
    scorer = Scorer(Config(reward_workers=1), {"bench": ("math",)}, lambda _, score: scores.put(score))
    tokens = np.zeros(8192, np.int32)

    def run(pairs: Sequence[tuple[str, str]]) -> tuple[float, float, list[Score]]:
        start = time.perf_counter()
        cpu = time.process_time()
        for key, (response, answer) in enumerate(pairs):
            prompt = Prompt("0", tokens[:200], "?" * 600, answer, "bench")
            scorer.submit(key, Attempt(prompt, response, tokens, len(tokens), True, 8192), [key])
        results = [scores.get() for _ in pairs]
        return time.perf_counter() - start, time.process_time() - cpu, results

    me = psutil.Process()
    kinds = {
        "integers": [(f"{THINKING}\\boxed{{{n}}}", str(n + n % 2)) for n in range(5000)],
        "LaTeX": [
            (f"{THINKING}\\boxed{{\\frac{{\\sqrt{{{n}}}}}{{2}}}}", f"\\sqrt{{{n + n % 2}}}/2") for n in range(300)
        ],
    }
    for kind, pairs in kinds.items():
        files = me.num_fds()
        memory = me.memory_info().rss
        seconds, cpu, results = run(pairs)
        right = sum(result.reward == 1 for result in results) / len(pairs)
        print(
            f"{kind}, 30 kB responses, {right:.0%} right: {len(pairs) / seconds:,.0f} a second on one worker; "
            f"the owner spends {1000 * cpu / len(pairs):.2f} ms on each, and gains {me.num_fds() - files} files and "
            f"{(me.memory_info().rss - memory) / 2**20:.1f} MiB"
        )
    for kind, response in STRANGE.items():
        seconds, _, (result,) = run([(response, "\\frac{1}{3}")])
        print(f"{kind}: {seconds:.2f} s, {result.error or result.reward}")
    scorer.pool.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--load", help="only load this file")
    parser.add_argument("--limit", type=int, default=1024, help="with --load: --max-prompt-tokens")
    args = parser.parse_args()
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # one core, so that figures compare across machines
    if args.load:
        load(args.model, args.load, args.limit)
        gc.unfreeze()
    else:
        scoring()
        with tempfile.TemporaryDirectory() as scratch:
            loading(args.model, Path(scratch))
