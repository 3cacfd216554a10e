"""Where a Kubernetes API server is and how to prove who we are: from the pod, else from a kubeconfig."""

from __future__ import annotations

import importlib
import os
import ssl
import tempfile
import threading
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from leaderlib import hubs
from leaderlib.clock import time_left
from leaderlib.contract import Refused
from leaderlib.errors import ConfigError, Unavailable
from leaderlib.url import Endpoint

from ..transport.http import header, versions

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class Access(NamedTuple):
    endpoint: Endpoint
    prefix: str
    """The path under which a gateway such as Rancher serves the cluster."""
    tls: ssl.SSLContext | None
    server_name: str | None
    namespace: str
    headers: str
    files: tuple[str, ...]
    """Those that it was read from."""
    versions: tuple[object, ...]
    """Theirs, before they were read."""
    context: str | None = None
    """None for a pod's service account."""

    def __repr__(self) -> str:
        return f"<Access to {self.endpoint}>"


class Credentials:
    """Loads them on a thread, because a credential plugin may outlast the deadline of the call that needs it."""

    def __init__(self, kubeconfig: str | None, context: str | None) -> None:
        self._kubeconfig, self._context = kubeconfig, context
        self._access: Access | None = None
        self.forked()

    def forked(self) -> None:
        self._lock = threading.Lock()
        self._loading: Future[Access] | None = None
        if self._access and not isinstance(self._access.tls, ssl.SSLContext):  # gevent and eventlet replace the class
            self.doubt(self._access)

    def get(self, deadline: float, *, refused: Access | None = None) -> Access:
        with self._lock:
            access = self._access
            if access and access is not refused and versions(access.files) == access.versions:
                return access
            loading = self._loading
            if not loading or loading.done():
                loading = Future()
                threading.Thread(target=self._load, args=(loading,), name="leaderlib-login", daemon=True).start()
                self._loading = loading  # only now: every later call would wait for one that never started
        try:
            return loading.result(time_left(deadline))
        except TimeoutError:
            raise Unavailable("the Kubernetes credentials were not ready in time") from None
        except ConfigError:
            if access and not refused:  # a file may be half written, and the old credentials may still serve
                return access
            raise

    def latest(self, deadline: float) -> Access:
        """Like `get`, but with no look at the files, which releases the GIL. The next call of `get` takes one."""
        access = self._access
        return access if access and access.versions else self.get(deadline)

    def doubt(self, access: Access) -> None:
        """Load them again before the next request."""
        with self._lock:
            if self._access is access:
                self._access = access._replace(versions=())

    def _load(self, loading: Future[Access]) -> None:
        earlier = self._access
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and (SERVICE_ACCOUNT / "token").exists()
        try:
            if not self._kubeconfig and not self._context and (earlier or in_pod):
                access = _from_pod()
            else:
                self._kubeconfig = self._kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
                load = partial(_from_kubeconfig, self._kubeconfig, self._context)
                # Under gevent only the main thread can start a credential plugin, or safely import a large library.
                access = hubs.call(hubs.application().spawn, load) if hubs.patched_by() == "gevent" else load()
            # `kubectl config use-context` must not move a running process to Leases that its rivals do not see.
            self._context = access.context
            if earlier and _are_two_clusters(earlier, access):
                access = earlier._replace(files=access.files, versions=access.versions)
            self._access = access._replace(namespace=earlier.namespace) if earlier else access
            loading.set_result(self._access)
        except Exception as error:
            loading.set_exception(error)


def _are_two_clusters(one: Access, other: Access) -> bool:
    """A cluster may change its address or its CA, but hardly both at once. Many clusters' contexts share a name."""
    if one.endpoint == other.endpoint or not one.tls or not other.tls:
        return False
    return set(one.tls.get_ca_certs(binary_form=True)).isdisjoint(other.tls.get_ca_certs(binary_form=True))


def _from_pod() -> Access:
    """Three files, read directly: importing the client library for them would double a small process's memory."""
    endpoint = Endpoint(os.environ["KUBERNETES_SERVICE_HOST"], int(os.environ.get("KUBERNETES_SERVICE_PORT", 443)))
    files = tuple(str(SERVICE_ACCOUNT / name) for name in ("token", "ca.crt"))
    before = versions(files)
    try:
        token, namespace = ((SERVICE_ACCOUNT / name).read_text().strip() for name in ("token", "namespace"))
        tls = _trusting(str(SERVICE_ACCOUNT / "ca.crt"))
    except OSError as error:
        raise ConfigError(f"cannot read the service account in {SERVICE_ACCOUNT} ({error}): check its mount") from error
    headers = header("Authorization", f"Bearer {token}")
    return Access(endpoint, "", tls, None, namespace, headers, files, before)


_one_load: dict[int, threading.Lock] = {}  # by process, since a fork may copy one that is held


def _from_kubeconfig(files: str, context: str | None) -> Access:
    try:
        library = importlib.import_module("kubernetes.config.kube_config")
    except ImportError as error:
        raise ConfigError(
            f"a kubeconfig needs a client library ({error}): pip install 'leaderlib[kubernetes]'"
        ) from error

    settings = library.Configuration()
    read = tuple(os.path.expanduser(file) for file in files.split(os.pathsep))
    before = versions(read)
    try:
        # The library writes embedded keys to files, and would lend ours to a load on another thread.
        with _one_load.setdefault(os.getpid(), threading.Lock()), tempfile.TemporaryDirectory() as folder:
            loader = library.KubeConfigLoader(library.KubeConfigMerger(files).config, context, temp_file_path=folder)
            loader.load_and_set(settings)
            named = (settings.ssl_ca_cert, settings.cert_file, settings.key_file)
            lasting = tuple(file for file in named if file and not file.startswith(folder))
            read, before = read + lasting, before + versions(lasting)
            server = urlsplit(settings.host)
            tls = _trusting(settings.ssl_ca_cert) if server.scheme == "https" else None
            if tls and settings.cert_file:
                tls.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except Exception as error:
        # A YAML error quotes the line, which may hold a token.
        reason = error if isinstance(error, library.ConfigException | OSError) else type(error).__name__
        raise ConfigError(
            f"cannot use the kubeconfig {files} ({reason}): run in a pod, or set KUBECONFIG or ?kubeconfig="
        ) from None
    token = next(iter(settings.api_key.values()), "").strip()
    if tls and not token and not settings.cert_file:
        # The library only logs a plugin's failure, which may pass. The server has refused nothing yet.
        raise Refused(f"the kubeconfig {files} gave no credentials: check its user, and any plugin, with kubectl")
    if not settings.verify_ssl:
        raise ConfigError(f"the kubeconfig {files} has insecure-skip-tls-verify: give certificate-authority instead")
    return Access(
        Endpoint(server.hostname or "", server.port or (443 if tls else 80)),
        server.path,
        tls,
        settings.tls_server_name,
        loader.current_context["context"].get("namespace") or "default",
        header("Authorization", token) if token else "",
        read,
        before,
        loader.current_context["name"],
    )


def _trusting(ca: str | None) -> ssl.SSLContext:
    # The default context of Python 3.13 is stricter than the certificates of many clusters.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca:
        context.load_verify_locations(ca)
    else:
        context.load_default_certs()
    return context
