"""The coordinator's process: it reads the data, starts users' code, opens the run's folder, and coordinates."""

import contextlib
import hashlib
import math
import signal
import sys
import time
import traceback
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from itertools import chain, islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from nanogrpo.checkpoint import Commits, pin_base, weight_checksums
from nanogrpo.config import Config
from nanogrpo.coordinator import Coordinator
from nanogrpo.data.chat import Template, end_of_turn, text_of
from nanogrpo.data.demonstrations import AssistantTurns
from nanogrpo.data.held_out import hold_out
from nanogrpo.data.skip_flat import FlatPrompts
from nanogrpo.data.sources import load_data
from nanogrpo.data.stream import Data, shuffled
from nanogrpo.environment.episodes import Episodes
from nanogrpo.environment.scoring import Scorer, correctness_of
from nanogrpo.errors import STOP_SIGNALS, UserError
from nanogrpo.layout import Plan
from nanogrpo.output.monitor import RolloutMonitor, Sources
from nanogrpo.output.outdir import LORA, START_OVER, OutDir, default_out, keep_checkpoint, stored_record
from nanogrpo.output.rollouts import RolloutFile
from nanogrpo.output.terminal import say
from nanogrpo.output.training import TrainingMonitor
from nanogrpo.planning.checks import MOST_SAMPLES
from nanogrpo.planning.disk import check_disk
from nanogrpo.planning.hardware import Hardware
from nanogrpo.policy import pretrained
from nanogrpo.policy.teacher import check_teacher
from nanogrpo.policy.thinking import ThinkingTokens
from nanogrpo.queues import Exit, QueueServer, Start
from nanogrpo.runtime.engine_check import EngineCheck
from nanogrpo.runtime.supervised import ReplayScheduler, SupervisedScheduler
from nanogrpo.runtime.supervisor import Supervisor
from nanogrpo.sample import Prompt, Sample, Score, Scored
from nanogrpo.scheduler import Scheduler


def main(
    config: Config, plan: Plan, architecture: PreTrainedConfig, hardware: Hardware, host: str | None, pipe: Connection
) -> None:
    for number in STOP_SIGNALS:  # the ranks get these too, and ask for an orderly stop
        signal.signal(number, signal.SIG_IGN)
    if config.debug:  # for a breakpoint in loss.py; multiprocessing has closed it
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    post = QueueServer(plan.gpus)
    pipe.send(post.serve(host))
    supervisor = Supervisor(post, config.stall_timeout)
    try:
        with contextlib.ExitStack() as cleanup:
            status = Startup(config, plan, architecture, supervisor, cleanup).coordinate(hardware)
    except UserError as error:
        supervisor.abort(str(error))
    except OSError as error:
        supervisor.abort(f"{error}. Put that right, and run the same command again.")
    except Exception as error:
        supervisor.abort(f"the coordinator failed: {error!r}", traceback.format_exc())
    supervisor.exit(Exit(status))


@dataclass
class Startup:
    config: Config
    plan: Plan
    architecture: PreTrainedConfig
    supervisor: Supervisor
    cleanup: contextlib.ExitStack
    scorer: Any = None  # a replay has none
    episodes: Any = None
    epoch_size: int = 0
    users_files: list[Path] = field(default_factory=list)  # those that shape what is learned
    inputs: dict[str, str] = field(default_factory=dict)  # digests of what else may change between two starts
    sources: Sources = field(default_factory=Sources)
    flat_prompts: FlatPrompts | None = None

    def coordinate(self, hardware: Hardware) -> int:
        """Returns the job's exit status."""
        config = self.config
        self.tokenizer = pretrained.load_tokenizer(config)
        self.eos_ids = pretrained.eos_ids(config.model, self.tokenizer)
        if config.chat_template or config.has_turns or (config.is_sft and self.tokenizer.chat_template):
            self.eos_ids = sorted({*self.eos_ids, end_of_turn(self.tokenizer)} - {None})
        if config.thinking_budget:
            ThinkingTokens(self.tokenizer, self.eos_ids)  # it refuses a model that does not think
        if config.chat_template:
            self.users_files.append(Path(config.chat_template).expanduser().resolve())
        stored_config = pretrained.model_folder(config.model, ["config.json"]) / "config.json"
        self.inputs["config.json of --model"] = hashlib.sha256(stored_config.read_bytes()).hexdigest()[:16]
        if config.teacher and self.plan.trainers:
            check_teacher(config, self.tokenizer)
            self.inputs["the weights of --teacher"] = pretrained.fingerprint(config.teacher)[:16]

        prepare = self.sampling if not self.plan.trainers else self.replay if config.replay else self.training
        scheduler, out = prepare()
        is_finished = out.is_finished(scheduler.last_step)
        if self.plan.trainers and not is_finished:
            check_disk(config, self.architecture, self.plan.dtype, scheduler.last_step - out.step, out.path)
        out.record_start(self.users_files, self.inputs, trains=not is_finished)
        if is_finished:
            step = out.ending["step"]
            say(f"{out.path} is finished, at step {step}. Raise --steps or --epochs to go on. {START_OVER}")
            return 0
        out.begin(self.plan, pretrained.COMMITS.get(config.model))
        if config.lora_rank and self.plan.trainers:
            pin_base(config, out.path)
        on_error = partial(self.post, 0)
        monitor: Any
        if self.plan.trainers:
            monitor = TrainingMonitor(scheduler, out, self.sources, on_error, hardware.flops, self.flat_prompts)
        else:
            monitor = RolloutMonitor(scheduler, out, self.sources, on_error)
        commits = Commits(config, out.path, self.plan.trainers, out.identity or {})
        check = EngineCheck(scheduler)
        coordinator = Coordinator(
            scheduler,
            check,
            monitor,
            self.supervisor,
            commits,
            self.architecture,
            self.scorer,
            self.episodes,
            self.text_of,
            self.epoch_size,
        )

        self.supervisor.send_all(Start(str(out.path), out.step, self.eos_ids))
        coordinator.run()
        monitor.close(was_signalled=bool(coordinator.signal_number))
        return 128 + coordinator.signal_number if coordinator.signal_number else 0

    def post(self, id: int, event: Any) -> None:
        """From any thread of this process, about the sample or the episode with that id."""
        self.supervisor.post.inbox.put((0, time.time(), Scored(id, event) if isinstance(event, Score) else event))

    def text_of(self, sample: Sample) -> str:
        return text_of(self.tokenizer, sample.response_tokens, sample.finished, self.eos_ids, self.config.stop)

    def training(self) -> tuple[Scheduler, OutDir]:
        config = self.config
        data = self.load_data(config)
        evaluation = _within_limit(list(data.evaluations.values()), config.eval_samples, most=None)
        out = self.open_folder(data.identity)
        last_step, end, cursor = self.extent(data.epoch_size, out)
        self.flat_prompts = FlatPrompts(data.prompt_at, out.path, cursor) if config.skips_flat else None
        stream = (self.flat_prompts or data).prompt_at, last_step, end, evaluation, out.step, cursor, data.setups
        if config.is_sft:
            turns = AssistantTurns(Template(self.tokenizer, config, None, is_whole=True))
            return SupervisedScheduler(turns.sample_of, config, self.plan, *stream), out
        return Scheduler(config, self.plan, *stream), out

    def extent(self, epoch_size: int, out: OutDir) -> tuple[int, int | None, int]:
        """The last step, where the stream of prompts ends, and where it goes on."""
        config = self.config
        cursor = out.resumed.cursor if out.resumed else 0
        if not config.epochs:
            return config.steps or 100, None, cursor
        # A short batch at an earlier end, or another batch size, can make it take more steps.
        end, size = config.epochs * epoch_size, config.prompts_per_step
        return config.steps or max(math.ceil(end / size), out.step + math.ceil((end - cursor) / size)), end, cursor

    def replay(self) -> tuple[Scheduler, OutDir]:
        config = self.config
        longest = config.max_prompt_tokens + config.max_new_tokens
        if config.is_sft:
            return self.rejection_sampling(
                RolloutFile(str(config.replay), self.architecture, longest, temperature=None)
            )
        file = RolloutFile(str(config.replay), self.architecture, longest, config.temperature)
        out = self.open_folder({"data set": file.fingerprint})
        return ReplayScheduler(config, self.plan, file, out.step), out

    def rejection_sampling(self, file: RolloutFile) -> tuple[Scheduler, OutDir]:
        config = self.config
        passed = [offset for offset, reward in file.finished if reward >= config.pass_reward]
        if not passed:
            raise UserError(
                f"no finished sample of {file.path} has the --pass-reward {config.pass_reward:g}. Lower it."
            )
        say(f"{len(passed):,} samples of {file.path} are finished, and have a reward of {config.pass_reward:g} or more")
        out = self.open_folder({"data set": f"{file.fingerprint} from {config.pass_reward}"})
        order = lru_cache(2)(partial(shuffled, config.seed, 0, len(passed)))

        def prompt_at(position: int) -> Prompt:
            return file.prompt_at(passed[order(position // len(passed))[position % len(passed)]])

        last_step, end, cursor = self.extent(len(passed), out)
        stream = prompt_at, last_step, end, (), out.step, cursor
        return SupervisedScheduler(lambda prompt: prompt.row["sample"], config, self.plan, *stream), out

    def sampling(self) -> tuple[Scheduler, OutDir]:
        """rollout.py's run is one evaluation."""
        config = self.config
        data = self.load_data(
            replace(config, data=(), eval_every=1) if config.eval_data else replace(config, eval_every=0)
        )
        sets = list((data.train or data.evaluations).values())
        prompts = _within_limit(sets, config.eval_samples, most=config.eval_prompts)
        say(
            f"sampling {config.eval_samples} for each prompt, of up to {config.eval_max_new_tokens:,} tokens, at "
            f"temperature {config.eval_temperature:g}, top-p {config.eval_top_p:g} and top-k {config.eval_top_k}"
        )
        pretrained.check_weights(config.model, self.architecture)
        folder = config.out or f"{default_out(config)}-samples-{time.strftime('%Y%m%d-%H%M%S')}"
        scheduler = Scheduler(config, self.plan, data.prompt_at, last_step=0, evaluation=prompts, episodic=data.setups)
        return scheduler, OutDir(replace(config, out=folder), None)

    def load_data(self, config: Config) -> Data:
        if config.has_turns:
            self.episodes = Episodes(config, self.tokenizer, self.eos_ids, self.post)
            self.cleanup.callback(self.episodes.pool.close)
        if getattr(self.tokenizer, "was_mislabelled", False):
            say("tokenizer: the class that its config names would garble text, so tokenizer.json is used as it is")
        data = load_data(config, self.tokenizer, self.episodes and self.episodes.describe)
        scorer = self.scorer = Scorer(config, data.rewards, self.post)
        self.cleanup.callback(scorer.pool.close)
        deciding_columns: set[str] = set()  # those that users' code asks for by name
        for source, columns in data.columns.items():
            deciding_columns.update(*(function.columns_needed for function in scorer.functions[source]))
            if setup := data.setups.get(source):
                self.episodes.add_source(source, setup, columns, data.rewards[source], scorer)
                deciding_columns.update(*self.episodes.programs[setup].parameters.values())
            else:
                scorer.check(source, columns)
        for program in self.episodes.programs.values() if self.episodes else ():
            if program.description:
                say(program.description)
        hold_out(data, config, deciding_columns)
        say(data.describe())
        for source in data.evaluations or ([] if self.plan.trainers else data.train):
            if config.given_pass_reward is None and len(scorer.functions[source]) > 1:
                if function := correctness_of(scorer.functions[source]):
                    say(f"{source}: for pass@k, a sample passes if {function} gives it 1. See --pass-reward.")
                else:
                    say(f"{source}: no pass@k. For that, add ,correctness=true to one reward, or pass --pass-reward.")
        self.users_files += sorted({file for one in (scorer, self.episodes) if one for file in one.pool.users_files})
        self.epoch_size = data.epoch_size
        self.inputs |= {f"the evaluation set {name}": digest for name, digest in data.evaluation_digests.items()}
        functions = {source: [one.name for one in some] for source, some in scorer.functions.items()}
        self.sources = Sources(functions, data.unsampled)
        return data

    def open_folder(self, data: dict[str, Any]) -> OutDir:
        config = self.config
        is_gone = config.model in pretrained.STAND_INS
        model = stored_record(config)["identity"]["model"] if is_gone else pretrained.fingerprint(config.model)
        # The seed orders the data, so under another one the cursor would skip some prompts and repeat others.
        identity = {"model": model, "--seed": config.seed, **data}
        frozen = []  # a resume reads these again, so it needs the very same weights
        if config.lora_rank:
            identity[LORA] = [config.lora_rank, config.lora_alpha]
        if config.lora_rank or config.kl_coef:
            identity["base checksums"] = weight_checksums(config.model)
            frozen.append(Path(config.model))
        if config.teacher:
            identity["teachers"] = {config.teacher: weight_checksums(config.teacher)}
            frozen.append(Path(config.teacher))
        out = OutDir(config, identity)
        for checkpoint in filter(pretrained.is_checkpoint, frozen):
            keep_checkpoint(checkpoint, f"The run in {out.path.resolve()} needs this checkpoint.")
        if not out.resumed:
            pretrained.check_weights(config.model, self.architecture)
        return out


def _within_limit(sets: list[Any], samples: int, most: int | None) -> list[Prompt]:
    """The prompts of one evaluation, whose samples all exist at once."""
    count = samples * sum(min(len(prompts), most or len(prompts)) for prompts in sets)
    if count > MOST_SAMPLES:
        raise UserError(f"{count:,} samples to evaluate are over the limit of {MOST_SAMPLES:,}. Set --eval-prompts.")
    return list(chain.from_iterable(islice(prompts, most) for prompts in sets))
