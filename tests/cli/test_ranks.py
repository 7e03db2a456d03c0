"""What becomes of a job whose tensor-parallel processes are stopped or killed."""

import pytest

from sparsegen.runtime.parallel.watchdog import Timeouts
from support.scaling import Job, assert_all_end, descendants, is_stopped, wait_for

RANKS = "--tensor-parallel-size", 2


@pytest.fixture
def job(tiny, tmp_path):
    return Job(tmp_path, tiny("llama"), rows=10, longest=8)


def test_a_stopped_rank_ends_the_job_and_its_rows_are_kept(job):
    with job.started(*RANKS, timeouts=Timeouts(silence=0.2, poll=0.05)) as driver:
        driver.wait_until_suspended()
        [follower] = driver.process.children()
        follower.suspend()
        status, said = driver.finish()
    assert (status, "rank 1 has been stopped for 0.2 s" in said) == (2, True)
    assert "The same command goes on" in said
    assert_all_end([follower])
    job.run()
    assert job.assert_same()["resumed_rows"] > 0


@pytest.mark.parametrize("stops", [False, True])
def test_no_rank_outlives_a_killed_job(job, stops):
    with job.started(*RANKS) as driver:
        [follower] = wait_for(lambda: descendants(driver.process, "follower"))
        if stops:
            follower.suspend()
            wait_for(lambda: is_stopped(follower))
        else:
            driver.wait_until_suspended()
    assert_all_end([follower])
