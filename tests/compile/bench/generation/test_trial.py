import pytest

from compile.bench.generation.trial import plan_trial
from runtime import StillframeError
from runtime.package.folder import Package


def plan(folder, new_tokens):
    return plan_trial(Package.open(folder), (512, 320), 1, None, new_tokens)


def test_no_frame_comes_twice(chat_package):
    prompts = plan(chat_package, 8).reference
    assert len({prompts.new().frame for _ in range(40)}) == 40


@pytest.mark.parametrize(("new_tokens", "text_tokens", "batches"), [(128, 112, [1, 2, 4]), (400, 96, [1, 2])])
def test_a_batchs_prompts_shrink_to_fit_the_cache(text_package, new_tokens, text_tokens, batches):
    trial = plan(text_package, new_tokens)
    assert (trial.reference.tokens, trial.batched.tokens, trial.batches) == (160, text_tokens, batches)


def test_a_batch_that_no_prompt_fits_becomes_a_note(bench, text_package):
    report = bench("--engines", "floor", "--new-tokens", "600", package=text_package)
    assert "Batches above 1 were not measured" in report["notes"][0]


@pytest.mark.parametrize("usage", [(319, 0), (320, 32)])
def test_a_reply_that_took_less_work_is_refused(chat_package, usage):
    with pytest.raises(StillframeError, match="would mislead"):
        plan(chat_package, 8).reference.check(*usage)
