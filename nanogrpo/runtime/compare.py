"""Compare the trainer with transformers on a model's family: python -m nanogrpo.runtime.compare MODEL

It reads only config.json, and draws a small random model of that kind. On two ranks it checks CP and TP.
"""

import copy
import tempfile
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
import tyro
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedConfig

from nanogrpo.config import Config
from nanogrpo.errors import UserError, fail, quiet_libraries
from nanogrpo.families import Shape, count_parameters
from nanogrpo.layout import Plan, build_ranks
from nanogrpo.packing import split
from nanogrpo.policy.pretrained import read_architecture
from nanogrpo.policy.weights import whole
from nanogrpo.sample import Batch, Decoding, Sample
from nanogrpo.train import build_trainer
from nanogrpo.world import join_world

SMALL = dict(vocab_size=320, hidden_size=128, intermediate_size=128, num_attention_heads=4, num_key_value_heads=2)
SMALL |= dict(head_dim=32, moe_intermediate_size=64, pad_token_id=0)
SMALL |= dict(linear_num_key_heads=4, linear_num_value_heads=8, linear_key_head_dim=16, linear_value_head_dim=16)
MOST_LAYERS = 6  # enough for every family's pattern of windows
WINDOW = 12
PROMPT = 41  # long enough to be shared
RESPONSES = (1, 9, 4, 2, 17, 6, 3, 5)
TOLERANCE = 1e-5


def shrunk(architecture: PreTrainedConfig) -> PreTrainedConfig:
    small = copy.deepcopy(architecture)
    layers = small.num_hidden_layers
    for name, value in vars(architecture).items():
        if name in SMALL:
            setattr(small, name, SMALL[name])
        elif isinstance(value, list) and len(value) == layers:
            setattr(small, name, value[:MOST_LAYERS])
    small.num_hidden_layers = min(layers, MOST_LAYERS)
    if getattr(small, "sliding_window", None):
        small.sliding_window = WINDOW
    small.dtype = torch.float32
    return small


def differences(architecture: PreTrainedConfig, plan: Plan, device: torch.device) -> tuple[float, float]:
    """The largest in log-probs, and in the gradients of their mean, on a packed row with a shared prompt."""
    torch.manual_seed(0)
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    theirs = AutoModelForCausalLM.from_config(copy.deepcopy(architecture), **options).eval()
    if (counted := count_parameters(architecture)[0]) != theirs.num_parameters():
        raise UserError(
            f"{architecture.model_type} has {theirs.num_parameters():,} parameters at this size, and its entry in "
            f"QUIRKS accounts for {counted:,}. Compare its norms and biases with the fields of Quirks."
        )
    for parameter in theirs.parameters():  # norms start at 1 and biases at 0, which would hide a mix-up
        parameter.data += (0.1 if parameter.ndim == 1 else 0.02) * torch.randn_like(parameter)
    random = np.random.default_rng(0)
    prompt, *responses = (random.integers(1, 256, length, np.int32) for length in (PROMPT, *RESPONSES))
    samples = [
        Sample(0, prompt, Decoding(len(tokens)), tokens, np.zeros(len(tokens), np.float32)) for tokens in responses
    ]

    def logprobs_of(sample: Sample) -> torch.Tensor:
        tokens = torch.from_numpy(sample.tokens).long()
        return theirs(tokens[None]).logits[0, PROMPT - 1 : -1].log_softmax(-1).gather(1, tokens[PROMPT:, None])[:, 0]

    expected = torch.cat([logprobs_of(sample) for sample in samples])
    expected.mean().backward()
    with tempfile.TemporaryDirectory() as folder:
        architecture.to_json_file(f"{folder}/config.json")  # save_pretrained would write only on rank 0
        save_file(dict(theirs.named_parameters()), f"{folder}/model.safetensors")
        trainer = build_trainer(Config(model=folder), plan, architecture, build_ranks(plan, device))
    [replica] = split(Batch(1, 1, [samples]), trainer.config, plan, architecture)
    [micro] = replica.micro_batches
    row = trainer.pack(micro)
    logprobs = trainer.policy(row, 1.0).logprobs
    (logprobs.sum() / len(expected)).backward()
    [got] = trainer.whole_samples([logprobs], row, micro)
    trainer.policy.drop_gathered_weights()
    shards = [(name, one.grad) for name, one in trainer.policy.named_parameters() if one.grad is not None]
    ours = dict(whole(shards, device, torch.float32))
    errors = [(ours[name].cpu() - one.grad).abs().max().item() for name, one in theirs.named_parameters()]
    return (got.cpu() - expected).abs().max().item(), max(errors)


def layouts(architecture: PreTrainedConfig, ranks: int) -> list[Plan]:
    plan = Plan(gpus=ranks, engine=None, cp=ranks, tokens_per_gpu=512, recompute_layers=1)
    takes_tp = ranks == 2 and not Shape.of(architecture).against_tp
    return [plan, replace(plan, cp=1, tp=2)] if takes_tp else [plan]


def compare(model: str, /) -> None:
    """Check that the trainer gives transformers' log-probs and gradients for a model's family.

    Args:
        model: A hub name, or a folder with config.json.
    """
    architecture = shrunk(
        read_architecture(Config(model=model, max_prompt_tokens=PROMPT, max_new_tokens=max(RESPONSES)))
    )
    device = join_world()
    for plan in layouts(architecture, dist.get_world_size()):
        logprobs, gradients = differences(architecture, plan, device)
        found = f"at cp {plan.cp} and tp {plan.tp}, log-probs differ by {logprobs:.0e} and gradients by {gradients:.0e}"
        if not max(logprobs, gradients) < TOLERANCE:
            raise UserError(f"{architecture.model_type} is computed wrongly: {found}. Do not train it.")
        if dist.get_rank() == 0:
            print(f"{architecture.model_type} agrees with transformers: {found}")
    dist.destroy_process_group()


if __name__ == "__main__":
    quiet_libraries()
    try:
        tyro.cli(compare)
    except UserError as error:
        fail(str(error))
