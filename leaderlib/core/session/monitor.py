"""The thread that looks at the service after each renewal: for revocations, and for other sessions that have died."""

from __future__ import annotations

import contextlib
from collections.abc import Callable

from leaderlib.core.runtime import FOREVER, Runtime, run
from leaderlib.core.service import Service
from leaderlib.core.session import revocation
from leaderlib.core.session.session import Session
from leaderlib.core.session.witness import SURVEY_INTERVAL, Witness
from leaderlib.errors import LeaderlibError

CONTENDING_SECONDS = 2.0
"""How long after a lost claim its caller counts as waiting, since it may be polling."""


class Monitor:
    def __init__(
        self, runtime: Runtime, service: Service, session: Session, witness: Witness, is_watching: Callable[[], bool]
    ) -> None:
        """`witness` outlives the session, and `mutex` guards it."""
        self._runtime = runtime
        self._service = service
        self._session = session
        self._witness = witness
        self._is_watching = is_watching
        self._has_register = True
        """Until a survey finds none."""
        self._renewed = False

    def renewed(self) -> None:
        self._renewed = True
        self._session.on_contention.wake()

    def run(self, deadline: Callable[[], float], keep_quiet: Callable[[], bool]) -> None:
        """Returns once the session has ended. A request that fails is made again after the next renewal."""
        session, now, survey_at = self._session, self._runtime.now, FOREVER
        session.ended.listen(session.on_contention.wake)
        while not session.ended.is_set:
            renewed, self._renewed = self._renewed, False
            if renewed and session.leases:
                with contextlib.suppress(LeaderlibError):
                    revocation.obey(self._service.ids(revocation.KEY, deadline()), session.leases)
            if renewed or now() >= survey_at:
                with contextlib.suppress(LeaderlibError):
                    self._survey(deadline())
                survey_at = FOREVER
            waiting = self._is_watching() or now() < session.contended_at + CONTENDING_SECONDS
            if self._has_register and waiting and not keep_quiet():
                survey_at = min(survey_at, now() + SURVEY_INTERVAL)
            run(session.on_contention.wait(survey_at - now()))

    def _survey(self, deadline: float) -> None:
        """End the sessions that this process has witnessed silent for their TTL, and look again."""
        with self._runtime.mutex:
            evidence = self._witness.evidence(self._runtime.now())
        surveys = self._service.survey(evidence, deadline)
        self._has_register = bool(surveys)
        with self._runtime.mutex:
            self._witness.saw(surveys, self._runtime.now())
