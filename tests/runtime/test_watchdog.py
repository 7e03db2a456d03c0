import threading
from itertools import count
from types import SimpleNamespace

import pytest

from sparsegen.runtime.parallel.watchdog import AwakeTimer, HangError, StallDetector, Timeouts
from support.scaling import jump_the_clock


@pytest.mark.parametrize(("gap_s", "counted_s"), [(0.5, 1.5), (86_400, 6)])
def test_time_spent_suspended_does_not_count(monkeypatch, gap_s, counted_s):
    jump_the_clock(monkeypatch, gap_s)
    timer = AwakeTimer(poll_s=1)
    assert [timer.read() for _ in range(3)][-1] == counted_s


def test_waiting_for_a_compiler_or_a_rank_is_a_hang_only_once_that_is_still(monkeypatch):
    jump_the_clock(monkeypatch, 1)
    sizes = count()
    helper = SimpleNamespace(pid=1, memory_info=lambda: SimpleNamespace(rss=min(next(sizes), 999)))
    stall, checks = StallDetector(Timeouts(), lambda: [helper]), 0
    with pytest.raises(HangError, match=r"for 300 s, at watchdog\.py"):
        for checks in range(9999):  # noqa: B007
            stall.check(threading.get_ident(), progress=None)
    assert checks == 999 + 300
