"""When freed memory goes back to the kernel."""

import pytest
import torch

from functrain._runtime.heap import _glibc, kept_heap


@pytest.mark.skipif(not _glibc(), reason="only glibc's heap is kept")
def test_the_outer_setting_returns_after_an_inner_one():
    def is_on_the_heap():
        return torch.empty(1 << 31, dtype=torch.uint8).data_ptr() < _glibc().sbrk(0)

    with kept_heap([], large=False):
        with kept_heap([]):
            pass
        assert not is_on_the_heap()
        with kept_heap([]):
            assert is_on_the_heap()
