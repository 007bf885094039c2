from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from engines.backends.llama_cpp.batches import LONG_RUN, Row, even_batches


@given(st.lists(st.integers(1, 2 * LONG_RUN), max_size=12))
def test_large_batches_are_even_and_all_hold_each_row_once_in_order(lengths):
    runs = [[Row(slot, at, 0, None) for at in range(length)] for slot, length in enumerate(lengths)]
    batches = list(even_batches(runs))
    assert len(batches) <= len(runs)
    assert all(
        len(set(Counter(row.slot for row in batch).values())) == 1 for batch in batches if len(batch) >= LONG_RUN
    )
    assert [[row for batch in batches for row in batch if row.slot == slot] for slot in range(len(runs))] == runs
