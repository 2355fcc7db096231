"""The callbacks on a range of nodes, which goes from 3 to 1 and then to 2."""

import json
import signal

import pytest

from testing.harness.flyte import Attempt, wait_until
from testing.harness.operator import Job
from testing.programs.trainers import resizing


def resized(work, folder):
    """Returns the programs' results, and the job's log."""
    with Job(Attempt(folder, work), environment={"OMP_NUM_THREADS": "1"}, forked=True) as job:
        job.start()
        wait_until(lambda: (folder / "stage-0").exists() or job.result, "the first stage", 200)
        job.delete(2, signal.SIGTERM, replace=False)
        job.delete(1, signal.SIGTERM, replace=False)
        wait_until(lambda: (folder / "stage-1").exists() or job.result, "the second stage")
        job.start(1)
        assert not job.finish().error
        first, last = (json.loads((folder / f"stage-{stage}").read_text()) for stage in (0, 2))
        return first | last, job.log()


@pytest.mark.slow
@pytest.mark.timeout(500)
@pytest.mark.parametrize("library", ["transformers", "lightning"])
def test_no_sample_is_skipped_or_repeated(elastic, tmp_path, library):
    programs = pytest.importorskip(f"testing.programs.trainers.{library}_resizes")
    results, log = resized(elastic(lambda: resizing.run(tmp_path, library), nnodes="1:3"), tmp_path)
    for name in programs.KEPT:
        (step, weights, more), (calm_step, calm_weights, calm_more) = results[name], results[f"calm {name}"]
        assert resizing.seen(tmp_path, name) == resizing.seen(tmp_path, f"calm {name}"), name
        assert (step, more) == (calm_step, calm_more) and weights == pytest.approx(calm_weights, abs=1e-5), name
    for name in programs.CHANGED:
        epochs = resizing.seen(tmp_path, name)
        assert [list(map(len, steps[:5])) for steps in epochs] == [[6] * 5, [4] * 5, [4] * 5], name
        for steps in epochs:
            # In this one way of reading, Accelerate fills a pass's last batch up with samples that it has had.
            counted = steps[:-1] if "each rank reads" in name else steps
            samples = [number for numbers in counted for number in numbers]
            assert len(set(samples)) == len(samples) and {*samples, *steps[-1]} == set(range(resizing.SAMPLES)), name
        assert results[name][0] == 25 and results[name][2] == {"lightning": 25, "transformers": 0}[library], name
    for reason in programs.REFUSED:
        assert reason in results[reason] and "Elastic(nnodes=2)" in results[reason]
    assert "The global batch stays 12" in log and "The global batch was 6 at the checkpoint, and is 4 now" in log
    assert library == "transformers" or "model.own_samples could not be put back" in log
    assert "model.forward" not in log
