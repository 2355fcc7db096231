"""A rehearsal passes each right program, and finds each mistake that is planted in one."""

import re

import pytest

from testing.harness.rehearsing import rehearse, sampled_for_ci
from testing.programs import mistakes

pytestmark = pytest.mark.timeout(600)


def skip_without_its_libraries(source):
    for library in re.findall(r"^ *(?:import|from) (datasets|lightning|transformers)\b", source, re.M):
        pytest.importorskip(library)


@pytest.mark.parametrize("name", sampled_for_ci({name: name for name in mistakes.RIGHT}, every=2))
def test_a_right_program_is_the_same_after_each_fault(tmp_path, name):
    skip_without_its_libraries(mistakes.right(name))
    done = rehearse(tmp_path, mistakes.right(name))
    faults = ["kill", "preempt", "resize"][: 3 if 'nnodes="' in mistakes.right(name) else 2]
    assert done.summary == dict.fromkeys(faults, "same"), done.output
    assert done.code == 0 and "would not have survived" not in done.output


@pytest.mark.parametrize("mistake", sampled_for_ci(mistakes.MISTAKES, every=2))
def test_a_planted_mistake_is_found(tmp_path, mistake):
    skip_without_its_libraries(mistakes.with_mistake(mistake))
    done = rehearse(tmp_path, mistakes.with_mistake(mistake), "--fault", mistake.fault)
    (found,) = done.verdicts.values()
    assert (done.code, found["verdict"]) == (1, "differs" if mistake.key else "failed"), done.output
    assert re.fullmatch(mistake.key or "None", str(found["key"])) and "Usually" in done.output, done.output
