"""GRPO, from one command: torchrun --nproc_per_node 8 train.py --model Qwen/Qwen3-8B

Every rank runs this file and hosts an engine. Rollout ranks only generate. Trainers train when a batch is ready, and
generate when none is. A coordinator process hands out the work through queues: see nanogrpo/coordinator.py.
"""

from nanogrpo.runtime.script import read_flags, run_script

if __name__ == "__main__":  # before torch loads, so that --help is quick
    flags = read_flags("Train a language model with GRPO. Under torchrun, start one process for each GPU.")

from pathlib import Path

import torch
from transformers import PreTrainedConfig

from nanogrpo.checkpoint import Saver, restore
from nanogrpo.config import Config
from nanogrpo.export import export_policy
from nanogrpo.kernels import Kernels, choose_kernels
from nanogrpo.layout import Plan, Ranks
from nanogrpo.model import Policy
from nanogrpo.output.outdir import default_out
from nanogrpo.parallel import apply_ep, apply_fsdp, apply_tp
from nanogrpo.planning.checks import check_for_training
from nanogrpo.policy.lora import Lora
from nanogrpo.policy.pretrained import config_files_to_save, weight_files
from nanogrpo.policy.teacher import teacher_of, within_vocabulary
from nanogrpo.policy.weights import load_shards
from nanogrpo.queues import Abandoned, Trained
from nanogrpo.rollout import build_engine, build_sampler, generate
from nanogrpo.runtime.device import StepMeter, host_threads, profiled, tune_allocator
from nanogrpo.runtime.job import Job, plan_for_kernels, run_job
from nanogrpo.trainer import Frozen, Trainer
from nanogrpo.weight_sync import WeightSync


def build_policy(
    architecture: PreTrainedConfig, plan: Plan, kernels: Kernels, ranks: Ranks, frozen: bool, lora: Lora | None = None
) -> Policy:
    """A sharded policy with no memory yet."""
    trains_all = not (frozen or lora)
    dtype = torch.float32 if trains_all else getattr(torch, plan.dtype)  # frozen weights need no fp32 masters
    policy = Policy(architecture, kernels, ranks, dtype)  # its attention is a ring over the CP ranks
    policy.eval().requires_grad_(trains_all)  # eval: with dropout the trainer would differ from the sampler
    policy.recompute(plan)
    if plan.tp > 1:
        apply_tp(policy, ranks.dense["tp"])
    if plan.ep > 1:
        apply_ep(policy, ranks.experts["ep"])
    if lora:
        lora.attach(policy)
    apply_fsdp(policy, plan, ranks, frozen)
    return policy


def build_trainer(config: Config, plan: Plan, architecture: PreTrainedConfig, ranks: Ranks) -> Trainer:
    """A trainer with the weights of --model."""
    lora = Lora.of(config)
    dtype = getattr(torch, plan.dtype)
    kernels = choose_kernels(architecture, ranks.device, dtype, frozen=bool(lora), cp=plan.cp)
    plan = plan_for_kernels(config, plan, architecture, ranks, kernels.plain)

    def filled(policy: Policy, model: str) -> Policy:
        policy.materialize(plan.offload)
        load_shards(policy, weight_files(model))
        return policy

    policy = filled(build_policy(architecture, plan, kernels, ranks, frozen=False, lora=lora), config.model)
    frozen: dict[str, Frozen] = {}
    if lora:
        lora.initialize(policy, config.seed)
    if config.kl_coef and lora:
        frozen["reference"] = lora.base_of(policy)
    elif config.kl_coef:
        frozen["reference"] = filled(build_policy(architecture, plan, kernels, ranks, frozen=True), config.model)
    if config.teacher:
        teacher = teacher_of(config)
        its_kernels = choose_kernels(teacher, ranks.device, dtype, frozen=True, cp=plan.cp)
        model = filled(build_policy(teacher, plan, its_kernels, ranks, frozen=True), config.teacher)
        frozen["teacher"] = within_vocabulary(model)
    return Trainer(config, plan, policy, frozen)


def grpo(job: Job) -> None:
    config, plan, ranks = job.config, job.plan, job.ranks
    if not ranks.trains:
        return generate(job)  # rollout.py

    config_files = config_files_to_save(config, job.eos_ids) if ranks.rank == 0 else {}
    engine = build_engine(job)  # vLLM, in this process. It has the GPU whenever the trainer does not.
    if engine:
        engine.sleep()
    tune_allocator(ranks.device, job.architecture.vocab_size, plan.offload)
    meter = StepMeter(ranks)
    trainer = build_trainer(config, plan, job.architecture, ranks)
    job.say(trainer.policy.kernels.describe())
    meter.peak_gib()  # forget the kernel trial's peak
    step = job.first_step
    if step:
        restore(trainer, job.out, step)
    saver = Saver(trainer, job.out, step, job.link, config_files)
    sync = WeightSync(trainer.policy, job.architecture, plan, ranks)
    sampler = build_sampler(job, engine, sync, trainer)

    def send_weights(metrics: dict[str, float] | None) -> None:
        job.send(Trained(metrics))  # the coordinator has the rollout ranks listen
        job.link.enter("syncing")
        sync.broadcast()  # over NCCL

    job.begin()
    send_weights(None)  # engines start with random ones

    # 1. Generate a group of responses for each prompt, on every GPU that is not training (sampler.py).
    # 2. Score each response as it ends (rewards.py), and keep the groups that teach something (loss.select).
    # 3. Compare each response with its group (loss.advantages), and deal the samples out (packing.py).
    while batch := sampler.generate_until_batch():
        # 4. Step down the gradient of the clipped loss (trainer.py). Rollout ranks generate on meanwhile.
        trace = job.out / f"profile-rank{ranks.rank}.json" if batch.step == config.profile_step else None
        with profiled(trace), host_threads(plan.offload and meter.gpu):
            metrics = trainer.step(batch, job.keep_going)
        if metrics is None:  # a signal cut it short, and no weight has changed
            job.send(Abandoned())
            continue

        # 5. Send the new weights to the engines, which take them between two tokens (weight_sync.py).
        step = batch.step
        send_weights({**metrics, "peak_memory_gib": meter.peak_gib()})
        if saver.is_due(step):
            saver.save(step)

    if config.save_every:
        saver.save(step)
    saver.wait()
    if sampler.finished and step:
        export_policy(trainer, job.out / "model", step, config_files)


def train(config: Config, owns_process: bool = False) -> Path:
    """In a single process it returns the run's folder, and can be called again. Under torchrun it ends the process."""
    check_for_training(config)
    run_job(config, grpo, training=True, owns_process=owns_process)
    return Path(config.out or default_out(config))


if __name__ == "__main__":
    run_script(train, flags)
