"""Delay with jitter, for kernels without netem."""

import fcntl
import heapq
import os
import random
import select
import socket
import struct
import threading

from leaderlib.clock import now

_TUNSETIFF, _TAP_WITHOUT_HEADER = 0x400454CA, 0x1002


class DelayLine:
    """A tap device that gives back each frame late. Each is delayed by itself, so some overtake others."""

    def __init__(self, device):
        self.seconds = {}
        """The mean delay, by source and target address."""
        self._tap = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(self._tap, _TUNSETIFF, struct.pack("16sH22x", device.encode(), _TAP_WITHOUT_HEADER))
        threading.Thread(target=self._carry, daemon=True).start()

    def _carry(self):
        waiting = []
        while True:
            if select.select([self._tap], [], [], max(waiting[0][0] - now(), 0) if waiting else None)[0]:
                frame = os.read(self._tap, 65536)
                if frame[12:14] == b"\x08\x00":  # IPv4, and not the device's own chatter
                    mean = self.seconds.get((socket.inet_ntoa(frame[26:30]), socket.inet_ntoa(frame[30:34])), 0)
                    heapq.heappush(waiting, (now() + mean * random.uniform(0.5, 1.5), frame))
            while waiting and waiting[0][0] <= now():
                os.write(self._tap, heapq.heappop(waiting)[1])
