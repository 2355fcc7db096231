"""Each training loop in the docs, as it is printed, ends with an undisturbed run's weights."""

import pytest

from tests.harness.flyte import ROOT
from tests.harness.printed import blocks_of

BODY = """
    from tests.harness.printed import Reader
    reader = Reader(strikes)
    weights = reader.run(source)
    assert attempt == len(strikes)
    return weights, reader.steps_made
    """
# By a word in the loop: its library, and after how many steps of its first two rounds it is struck.
LIBRARIES = {
    "accelerator.": ("accelerate", [105, 5]),
    "TrainingArguments": ("transformers.trainer", [2, 7]),
    ".fit(": ("lightning", [7, 3]),
    "fold": ("torch", [130, 15]),
    "": ("torch", [105, 5]),
}
LOOPS = {
    f"{file.stem}-{number}": source
    for file in sorted(ROOT.glob("docs/*/*.md"))
    for number, source in enumerate(blocks_of(file, "python"))
    if any(word in source for word in ("Steps(", "should_stop()", "FlyteCheckpoint(")) and "@task" not in source
}


def test_the_loops_are_found():
    assert len(LOOPS) == 11


@pytest.mark.slow
@pytest.mark.parametrize("source", LOOPS.values(), ids=LOOPS)
def test_a_kill_and_a_stop_change_no_weight(elastic, source):
    library, strikes = next(LIBRARIES[word] for word in LIBRARIES if word in source)
    pytest.importorskip(library)
    work = elastic(BODY, "tuple[list[float], int]", "source: str, strikes: list[int]", nnodes=2, max_restarts=2)
    calm, all_steps = work(source=source, strikes=[])
    struck, last_steps = work(source=source, strikes=strikes)
    assert struck == calm and last_steps < all_steps
