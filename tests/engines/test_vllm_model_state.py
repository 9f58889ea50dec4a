"""Models whose loading leaves more behind than parameters."""

import functools

import pytest

from support import odd_models


@pytest.mark.parametrize(
    ("after_loading", "is_first_shared", "reason"),
    [
        (odd_models.ordinary_state, True, None),
        (odd_models.hidden_write, True, "only loading the checkpoint makes helper right"),
        (odd_models.address_table, False, "a table of the addresses"),
        (odd_models.outside_reference, False, "refers to the memory of lm_head.weight"),
    ],
)
def test_a_later_engine_has_the_same_model_or_says_why_it_loaded_its_own(
    processes, checkpoints, after_loading, is_first_shared, reason
):
    options = {"prepare": functools.partial(odd_models.register, after_loading)}
    ordinary, first = (
        processes.ordinary(checkpoints(), **options),
        processes.engine(checkpoints(), **options),
    )
    first.wait()
    later = processes.engine(checkpoints(), max_model_len=128, **options)
    for engine in first, later:
        assert engine.result() == ordinary.result()
        assert engine.call("apply_model", odd_models.state_of) == ordinary.call(
            "apply_model", odd_models.state_of
        )
    assert (first.entries() != [None], later.entries() != [None]) == (is_first_shared, not reason)
    assert reason is None or reason in later.log
