import contextlib

import numpy as np
import pytest

from compile.verify import running
from runtime.errors import InputError
from runtime.execution.executor import Executor
from runtime.inputs.messages import parse_messages
from runtime.inputs.prompts import Prompter
from runtime.package.folder import Package
from runtime.scoring.job import Job, Query
from runtime.scoring.scorer import Scorer
from tests.support.reference import frame, user

MESSAGES = user(frame(512, 320), "Is the door open?")


@pytest.fixture(scope="module")
def score(qwen_package):
    """Scores a query for each pair of extra and wanted tokens."""
    package = Package.open(qwen_package)
    picture, (prompt,) = Prompter(package).build([parse_messages(MESSAGES)])
    with contextlib.closing(Scorer(Executor(package))) as scorer:
        yield lambda *asked: running.score(scorer, Job(picture, [Query(prompt, *pair) for pair in asked]))


def test_whole_rows_and_picked_tokens_come_back_in_the_order_asked(score, qwen_reference):
    asked = [([7, 8], [5, 3]), ([7], None), ([], [9]), ([6], None), ([7, 8], [3]), ([7, 9], range(2048))]
    for row, (extra, wanted) in zip(score(*asked).rows, asked, strict=True):
        expected = qwen_reference.rows(MESSAGES, extra)[-1]
        np.testing.assert_allclose(row, expected if wanted is None else expected[list(wanted)], atol=1e-4)


def test_a_sequence_that_fits_no_program_is_refused(score):
    with pytest.raises(InputError, match=r"shapes\.text_tokens"):
        score(([7] * 690, [1]))
