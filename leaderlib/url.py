"""Service URLs. They may list several hosts, which `urllib.parse` cannot split, and they hold secrets."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import unquote

from leaderlib.errors import ConfigError

if TYPE_CHECKING:
    import ssl

TLS_OPTIONS = ("ca", "cert", "key")

_URL = re.compile(r"([a-zA-Z][\w+.-]*)://(?:([^/?]*)@)?([^/?]*)([^?]*)(?:\?(.*))?", re.DOTALL)
_ENDPOINT = re.compile(r"(?:\[([0-9a-fA-F:.]+(?:%\w+)?)\]|([\w.%-]+))(?::([0-9]{1,5}))?")
_ENCODE = "write @ / ? and % in a password as %40 %2F %3F and %25"
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "1"), True) | dict.fromkeys(("false", "no", "off", "0"), False)


class Endpoint(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def unknown(what: str, word: str, valid: Iterable[str]) -> ConfigError:
    """The error for a mistyped word, with the nearest valid one."""
    from difflib import get_close_matches

    choices = sorted(valid)
    hint = "".join(f"did you mean {near!r}? " for near in get_close_matches(word, choices, n=1, cutoff=0.5))
    return ConfigError(f"unknown {what} {word!r}: {hint}Choose from {', '.join(choices)}")


class Url:
    """A parsed URL, with its parts decoded. Its repr and its errors show no credentials and no option's value."""

    def __init__(self, text: str) -> None:
        match = _URL.fullmatch(text.strip())
        if not match:
            raise ConfigError("the URL must look like scheme://host:port, for example redis://localhost:6379")
        scheme, credentials, self._hosts, path, query = match.groups("")
        self.scheme = scheme.lower()
        # An unencoded / or ? in a password pushes the rest of it into the parts that errors quote.
        pairs = [pair.partition("=") for pair in query.split("&") if pair.strip()]
        if self._hosts and ("@" in path or any("@" in name for name, _, _ in pairs)):
            raise ConfigError(f"the URL has an @ after its host: {_ENCODE}")
        username, _, password = credentials.partition(":")
        self.username = unquote(username) or None
        self.password = unquote(password) or None
        self.path = unquote(path).rstrip("/")
        """Empty, or with its leading slash and without a trailing one."""
        self.options = {unquote(name).strip().lower(): unquote(value).strip() for name, _, value in pairs}
        if len(self.options) < len(pairs):
            raise ConfigError("the URL gives an option twice: keep one")

    def __repr__(self) -> str:
        return f"<Url {self.scheme}://>"

    @property
    def host(self) -> str:
        """All that stands in the place of the hosts, for a scheme that has a name there."""
        return unquote(self._hosts).strip()

    def endpoints(self, default_port: int) -> list[Endpoint]:
        """At least one endpoint, in the URL's order and without repeats."""
        found = []
        for text in filter(None, map(str.strip, self._hosts.split(","))):
            match = _ENDPOINT.fullmatch(text)
            if not match or not 0 < int(match[3] or default_port) < 65536:
                raise ConfigError(
                    f"the URL has a bad host or port: write host, host:port or [::1]:port, with a port "
                    f"from 1 to 65535, and {_ENCODE}"
                )
            found.append(Endpoint(unquote(match[1] or match[2]).lower(), int(match[3] or default_port)))
        if not found:
            raise ConfigError(f"the URL names no host: write {self.scheme}://host:{default_port}")
        return list(dict.fromkeys(found))

    def allow(self, *options: str, tls: bool = False) -> None:
        """Refuse every option but these, and the TLS options if `tls`."""
        valid = {"ttl", "namespace", *options, *(TLS_OPTIONS if tls else ())}
        for name in self.options.keys() - valid:
            if any("@" in value for value in self.options.values()):
                raise ConfigError(f"the URL has an unknown option, or an @ after its host: {_ENCODE}")
            if name in TLS_OPTIONS:
                raise ConfigError(f"the option {name!r} needs TLS, which {self.scheme}:// does not use")
            raise unknown(f"{self.scheme}:// option", name, valid)
        if "key" in self.options and "cert" not in self.options:
            raise ConfigError("the option 'key' needs 'cert' too: the client certificate that it belongs to")

    def flag(self, option: str, *, default: bool = False) -> bool:
        if option not in self.options:
            return default
        if (value := _BOOLEANS.get(self.options[option].lower())) is None:
            raise ConfigError(f"the option {option!r} must be true or false")
        return value

    def tls_context(self) -> ssl.SSLContext:
        """A context that verifies the server's certificate and host name. Reads the files of `?ca=&cert=&key=`."""
        import ssl

        ca, cert, key = (self.options.get(option) for option in TLS_OPTIONS)
        try:
            context = ssl.create_default_context(cafile=ca)
            if cert:
                context.load_cert_chain(cert, key, password="")  # never prompt on the terminal
        except OSError as error:
            files = ", ".join(f"{option}={self.options[option]!r}" for option in TLS_OPTIONS if option in self.options)
            raise ConfigError(f"cannot load the TLS files {files} ({error}): give unencrypted PEM files") from error
        return context
