"""Each training loop in the docs, as it is printed, passes a rehearsal."""

import pytest

from testing.harness.flyte import ROOT
from testing.harness.rehearsing import rehearse, sampled_for_ci
from testing.programs.printed import LOOPS, library_of


def test_the_loops_are_found():
    assert len(LOOPS) == 12


@pytest.mark.timeout(600)
@pytest.mark.parametrize("source", sampled_for_ci(LOOPS, every=4))
def test_no_fault_changes_a_weight(tmp_path, source):
    pytest.importorskip(library_of(source))
    (tmp_path / "loop.py").write_text(source)
    done = rehearse(tmp_path, (ROOT / "testing/programs/printed_loop_task.py").read_text())
    assert done.code == 0 and len(done.verdicts) >= 2, done.output
