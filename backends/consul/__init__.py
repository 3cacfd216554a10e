"""Consul, through its HTTP API."""

from .backend import ConsulBackend

__all__ = ["ConsulBackend"]
