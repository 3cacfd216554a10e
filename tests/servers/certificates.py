"""A throwaway certificate authority."""

import trustme


class Certificates:
    """PEM files in `folder`: `ca`, `other_ca`, and a cert and a key each for `server`, `misnamed` and `client`."""

    def __init__(self, folder):
        folder.mkdir(exist_ok=True)
        authority = trustme.CA()
        self.ca, self.other_ca = folder / "ca.pem", folder / "other-ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        trustme.CA().cert_pem.write_to_path(self.other_ca)
        hosts = {"server": ["127.0.0.1", "localhost", "::1"], "misnamed": ["other.invalid"], "client": ["app.invalid"]}
        for role, names in hosts.items():
            issued = authority.issue_cert(*names)
            for part, pem in ("cert", issued.cert_chain_pems[0]), ("key", issued.private_key_pem):
                path = folder / f"{role}-{part}.pem"
                pem.write_to_path(path)
                setattr(self, f"{role}_{part}", path)

    @property
    def query(self):
        """The URL options of a client that is in order."""
        return f"ca={self.ca}&cert={self.client_cert}&key={self.client_key}"
