"""A training whose every round saves two steps, and then waits to be struck or told to finish."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist

from flytekitplugins.torchelastic import get_checkpoint, save_checkpoint, should_stop
from flytekitplugins.torchelastic.worker.round import current_round
from testing.harness.sharding import Shard, distribute_tensor


def train(rank, attempt, folder: str, sharded: bool, stores: int, awaits_copy: bool) -> int:
    """Returns its last step. It waits for the upload of the step `stores`, and at a stop it saves ten steps on.

    Each rank writes its round's world size and first step into `folder`, where a file named "finish" ends the training.
    """
    dist.init_process_group("gloo")
    world = dist.get_world_size()

    def weights(step):
        whole = torch.arange(6e5) + step
        return distribute_tensor(whole, dist.init_device_mesh("cpu", (world,)), [Shard(0)]) if sharded else whole

    first = 0
    if checkpoint := get_checkpoint():
        checkpoint.load(state := {"weights": weights(-1)})
        first = checkpoint.step
        assert state["weights"].equal(weights(first))
    for step in (first + 1, first + 2):
        saved = save_checkpoint({"weights": weights(step)}, step)
        if step == stores:
            saved.result()
    current_round().saver.last.held.result()
    this_round = current_round()
    this_round.channel.wait(lambda: not awaits_copy or this_round.known.settled.held[-1].is_copied)
    # A stop that finds a rank before its first call ends that rank at once, and the test may strike after the barrier.
    should_stop()
    dist.barrier()
    Path(folder, f"round-{attempt}-rank-{rank}").write_text(json.dumps([world, first]))
    while not should_stop():
        finish = torch.tensor(int(Path(folder, "finish").exists()))
        dist.all_reduce(finish)
        if finish:
            return step
        time.sleep(0.02)
    current_round()._series.vouch_for(step + 10)
    save_checkpoint({"weights": weights(step + 10)}, step + 10)
    raise SystemExit
