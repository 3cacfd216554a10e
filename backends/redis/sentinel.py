"""A primary that Sentinels monitor and replace."""

from __future__ import annotations

from typing import Self

from leaderlib.errors import ConfigError
from leaderlib.url import Endpoint, Url

from .discovery import DiscoveringBackend
from .link import Server, login, uses_tls
from .safeguards import OPTIONS


class SentinelBackend(DiscoveringBackend):
    def __init__(self, url: Url) -> None:
        url.allow(*OPTIONS, "min_replicas", "sentinel_username", "sentinel_password", tls=uses_tls(url))
        super().__init__(url, url.endpoints(26379))
        self._service, _, database = url.path[1:].partition("/")
        if not self._service:
            raise ConfigError(f"the URL must end with the monitored name, as in {url.scheme}://a,b,c/mymaster")
        self._login = login(url.username, url.password, database)
        self._sentinel_login = login(url.options.get("sentinel_username"), url.options.get("sentinel_password"))

    @classmethod
    def from_url(cls, url: Url) -> Self:
        return cls(url)

    def _ask(self, guide: Endpoint, deadline: float) -> tuple[Server, int]:
        # During a failover, only the second names the promoted replica.
        questions = [("SENTINEL", "MASTER", self._service), ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", self._service)]
        try:
            link, [fields, (host, port)] = Server.at(guide, self._url, self._sentinel_login).connect(
                questions, deadline
            )
        except ConfigError as error:
            raise ConfigError(
                f"{error} (it was asked as a Sentinel, whose login is ?sentinel_username= and ?sentinel_password=)"
            ) from error.__cause__
        link.close()
        replicas = int(fields[fields.index("num-slaves") + 1])  # a Sentinel remembers those that are down
        return Server.at(Endpoint(host, int(port)), self._url, self._login), 1 + replicas
