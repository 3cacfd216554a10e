"""etcd, through its v3 JSON gateway."""

from .backend import EtcdBackend

__all__ = ["EtcdBackend"]
