"""What a rank is built from, and the bookkeeping around train.py's loop: reports, profiles, signals and checkpoints."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nanogrpo.config import Config
from nanogrpo.layout import share
from nanogrpo.policy.pretrained import changed_files, load_tokenizer
from nanogrpo.queues import Abandoned, Learning, Note, Trained
from nanogrpo.runtime.checkpoint import Saver, restore
from nanogrpo.runtime.device import StepMeter, host_threads, profiled, tune_allocator
from nanogrpo.runtime.job import Job
from nanogrpo.runtime.model_files import export_policy
from nanogrpo.sample import Batch
from nanogrpo.sampler import Sampler, StopStrings
from nanogrpo.sync import WeightSync
from nanogrpo.trainer import build_trainer


def generate_to_the_end(config: Config, job: Job) -> None:
    """A rollout rank's life. No batch ever comes to it."""
    sync = WeightSync(None, job.architecture, job.plan, job.ranks)
    sampler = build_sampler(config, job, sync)
    job.begin()
    sampler.generate_until_batch()


def build_sampler(config: Config, job: Job, sync: WeightSync) -> Sampler:
    stops = StopStrings(config.stop, load_tokenizer(replace(config, chat_template=None))) if config.stop else None
    return Sampler(job.engine, sync.current, job.link, job.ranks, config.seed, job.eos_ids, stops)


class TrainerRank:
    def __init__(self, config: Config, job: Job) -> None:
        self.config = config
        self.job = job
        tune_allocator(job.ranks.device, job.architecture.vocab_size, job.plan.offload)
        self.meter = StepMeter(job.ranks)
        self.trainer = build_trainer(config, job.plan, job.architecture, job.ranks)
        self.meter.peak_gib()  # forget the kernel trial's peak
        self.step = job.first_step  # the version of the weights
        self.metrics: dict[str, float] | None = None  # of the step that made them
        if self.step:
            restore(self.trainer, job.out, self.step)
        self.sync = WeightSync(self.trainer.policy, job.architecture, job.plan, job.ranks)
        self.sampler = build_sampler(config, job, self.sync)
        self.changed_files = changed_files(config, job.eos_ids) if job.ranks.rank == 0 else None
        self.saver = Saver(self.trainer, job.out, self.step, job.link, self.changed_files)
        kernels = self.trainer.policy.kernels.describe()
        job.tell(Note(kernels))
        if kernels != share(kernels, job.ranks.trainers_host):
            job.link.send(Note(textwrap.indent(kernels, f"rank {job.ranks.rank}: ")))
        job.begin()

    @contextmanager
    def monitoring(self, batch: Batch) -> Iterator[None]:
        is_profiled = batch.step == self.config.profile_step
        path = self.job.out / f"profile-rank{self.job.ranks.rank}.json" if is_profiled else None
        with profiled(path), host_threads(offload=self.job.plan.offload and self.meter.gpu):
            yield

    def keep_going(self) -> bool:
        """Asked between micro-batches. After a signal the answer is no."""
        self.job.tell(Learning(*self.trainer.progress))
        return self.job.keep_going()

    def accept(self, batch: Batch, metrics: dict[str, float] | None) -> bool:
        """Take note of a step's end. Returns False if it was given up, and so changed no weight."""
        if metrics is None:
            self.job.tell(Abandoned())
            return False
        self.step = batch.step
        self.metrics = {**metrics, "peak_memory_gib": self.meter.peak_gib()}
        return True

    def sync_weights(self) -> None:
        self.job.tell(Trained(self.metrics))  # the coordinator has the rollout ranks listen
        self.job.link.enter("syncing")
        self.sync.broadcast()

    def save_if_due(self) -> None:
        if self.config.saves_at(self.step):
            self.saver.save(self.step)

    def save_and_export(self) -> None:
        if self.config.save_every:
            self.saver.save(self.step)
        self.saver.wait()
        if self.sampler.finished and self.step:
            export_policy(self.trainer, self.job.out / "model", self.step, self.changed_files)
