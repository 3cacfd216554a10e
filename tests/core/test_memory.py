"""What the memory service promises beyond the contract."""

import subprocess
import sys

import pytest

A_TEST_RUN = """
import sqlite3, sys
import freezegun, time_machine

with {clock}:
    from leaderlib.fencing import fence_sql
    from leaderlib.testing import FakeService

    for test in range(3):
        with FakeService() as service, sqlite3.connect(sys.argv[1]) as database:
            for write in range({writes}):
                with service.connect().lock("ledger") as lease:
                    fence_sql(database, "ledger", lease.token)
"""


@pytest.mark.parametrize("clock", ["freezegun.freeze_time('{}')", "time_machine.travel('{}', tick=False)"])
def test_tokens_pass_a_fence_that_earlier_tests_have_used_whatever_their_clocks_said(clock, tmp_path):
    for date, writes in ("2099-01-01", 3), ("2001-01-01", 1):
        code = A_TEST_RUN.format(clock=clock.format(date), writes=writes)
        subprocess.run([sys.executable, "-c", code, tmp_path / "test.db"], check=True)
