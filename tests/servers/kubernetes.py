"""A real kube-apiserver on its own etcd, with the Role that the docs give and no other right."""

import base64
import contextlib
import json
import re
import subprocess
import uuid

import trustme

from tests.servers.base import ROOT, Daemon, Service, free_port, program
from tests.servers.certificates import Certificates
from tests.servers.etcd import Etcd
from tests.servers.proxy import Proxy


class Kubernetes(Service):
    """Clients are the service account `my-app` of the namespace `my-team`."""

    def start(self):
        self.etcd = Etcd()
        self.etcd.folder, self.etcd.daemons = self.folder, self.daemons
        self.etcd.start()
        self.tls = tls = Certificates(self.folder / "tls")
        self.clients = trustme.CA()
        self.clients.cert_pem.write_to_path(self.folder / "clients.pem")
        self.port = free_port()
        admin = uuid.uuid4().hex
        (self.folder / "tokens.csv").write_text(f"{admin},admin,admin,system:masters\n")
        self.admin = self.kubeconfig({"token": admin})
        self.apiserver = self.spawn(
            [
                program("kube-apiserver", "kubernetes"),
                f"--etcd-servers=http://{self.etcd.hosts}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                f"--secure-port={self.port}",
                f"--tls-cert-file={tls.server_cert}",
                f"--tls-private-key-file={tls.server_key}",
                f"--client-ca-file={self.folder}/clients.pem",
                f"--token-auth-file={self.folder}/tokens.csv",
                "--authorization-mode=RBAC",
                "--service-account-issuer=https://kubernetes.invalid",
                f"--service-account-key-file={tls.server_cert}",
                f"--service-account-signing-key-file={tls.server_key}",
                "--service-cluster-ip-range=10.0.0.0/24",
            ]
        )
        self.wait()
        self.kubectl("create", "namespace", "my-team")
        self.kubectl("create", "serviceaccount", "my-app")
        role = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/backends/kubernetes.md").read_text(), re.DOTALL)[1]
        self.kubectl("create", "--filename=-", input=role)
        self.token = self.kubectl("create", "token", "my-app", "--duration=24h").strip()
        client = self.kubeconfig()
        self.apiserver.wait_until(lambda: self.kubectl("auth", "can-i", "create", "leases", f"--kubeconfig={client}"))
        self.url = f"kubernetes://?kubeconfig={client}"

    def wait(self):
        self.apiserver.wait_until(lambda: self.kubectl("get", "--raw=/readyz") == "ok", timeout=120)

    def kubeconfig(self, user=None, *, port=None, **cluster):
        """The path of a new kubeconfig."""
        cluster = {
            "server": f"https://127.0.0.1:{port or self.port}",
            "certificate-authority-data": base64.b64encode(self.tls.ca.read_bytes()).decode(),
        } | cluster
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "my-team"}}],
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": user or {"token": self.token}}],
        }
        path = self.folder / f"kubeconfig-{uuid.uuid4().hex}"
        path.write_text(json.dumps(config))
        return path

    def client_certificate(self, user):
        """The PEM text of a certificate and of its key."""
        issued = self.clients.issue_cert("app.invalid", common_name=user)
        return issued.cert_chain_pems[0].bytes(), issued.private_key_pem.bytes()

    def kubectl(self, *arguments, input=""):
        """The output of an administrator's command."""
        options = [f"--kubeconfig={self.admin}", f"--cache-dir={self.folder}/cache"]
        command = [program("kubectl", "kubernetes"), *options, *arguments]
        return subprocess.check_output(command, input=input, text=True, stderr=subprocess.PIPE)

    @contextlib.contextmanager
    def behind_gateway(self):
        """Like `proxied`, but the proxy sees plain HTTP, as an ingress does."""
        port = free_port()
        options = [f"--kubeconfig={self.kubeconfig()}", f"--cache-dir={self.folder}/cache", f"--port={port}"]
        gateway = Daemon([program("kubectl", "kubernetes"), "proxy", *options], self.folder / "gateway.log").start()
        try:
            gateway.wait_until(lambda: f":{port}" in gateway.log.read_text())
            with Proxy() as proxy:
                config = self.kubeconfig(server=f"http://127.0.0.1:{proxy.route(port)}")
                yield f"kubernetes://?kubeconfig={config}", proxy
        finally:
            gateway.kill()

    @contextlib.contextmanager
    def proxied(self):
        with Proxy() as proxy:
            yield f"kubernetes://?kubeconfig={self.kubeconfig(port=proxy.route(self.port))}", proxy
