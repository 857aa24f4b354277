"""Every GPU target has the facts of a card, even one that tld's table lacks."""

import pytest

from tld._protocol import targets


@pytest.mark.parametrize(("target", "shared"), [("sm_61", 96), ("sm_101a", 227), ("sm_130a", 99)])
def test_a_gpu_that_is_not_in_the_table_gets_the_nearest_ones_facts(target, shared):
    card = targets.usual_card(target)
    assert (targets.of_device(card), card.shared_per_block) == (target, shared << 10)
