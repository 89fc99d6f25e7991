"""A world of which only rank 0 exists. The stub NCCL waits for no peer, and torch's fake back end replaces gloo."""

import os

import torch
import torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
from on_null_gpu import after_import, around


@after_import("vllm.distributed.parallel_state")
def ask_no_peer_where_it_is(module):
    module.in_the_same_node_as = lambda group, source_rank=0: [rank == source_rank for rank in range(group.size())]


@after_import("vllm.distributed.device_communicators.shm_broadcast")
def wait_for_no_reader(module):
    module.MessageQueue.create_from_process_group = staticmethod(lambda *args, **kwargs: None)


def join_faked_world():
    @around(dist, "new_group")
    def _(new_group, *args, backend=None, **options):
        return new_group(*args, backend="cpu:fake" if backend == "gloo" else backend, **options)

    torch.cuda.set_device(0)
    dist.init_process_group(
        "cpu:fake,cuda:nccl", store=dist.HashStore(), rank=0, world_size=int(os.environ["WORLD_SIZE"])
    )
    return torch.device("cuda", 0)
