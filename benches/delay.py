#!/usr/bin/env python3
"""A long, lossy network between network namespaces, for kernels that have no netem.

Each namespace gets a TUN device `eth0`; the i-th has the address 10.77.0.(i+1)/24. This program
carries IPv4 packets between them, each after half the round trip. It prints "ready" once they are
up, and the devices go away when it ends. It needs root and iproute2.
"""

import argparse
import ctypes
import fcntl
import os
import random
import select
import signal
import struct
import subprocess
import time
from collections import deque

TUNSETIFF = 0x400454CA
IFF_TUN_WITHOUT_HEADER = 0x1001
CLONE_NEWNET = 0x40000000
DESTINATION = slice(16, 20)  # of an IPv4 header
BATCH = 64  # packets read from one device before those that are due get their turn


def plug(namespace: str, host: int, rate: str | None) -> int:
    """Enters a namespace and gives it a device. Returns the far end of that device."""
    with open(f"/run/netns/{namespace}", "rb") as handle:
        if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), CLONE_NEWNET) != 0:
            raise OSError(ctypes.get_errno(), f"cannot enter the namespace {namespace}")
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", b"eth0", IFF_TUN_WITHOUT_HEADER))
    # The long queue keeps a burst from being lost while this program is off the CPU.
    commands = [
        "ip link set lo up",
        f"ip addr add 10.77.0.{host}/24 dev eth0",
        "ip link set eth0 txqueuelen 20000 up",
    ]
    if rate:
        commands.append(f"tc qdisc add dev eth0 root tbf rate {rate} burst 256kb latency 20ms")
    for command in commands:
        subprocess.run(command.split(), check=True)
    return device


def carry(devices: dict[bytes, int], delay_s: float, loss: float, chance: random.Random) -> None:
    """Moves packets to the device that has their destination address, for ever."""
    in_flight: deque[tuple[float, int, bytes]] = deque()
    sources = list(devices.values())
    while True:
        wait = max(in_flight[0][0] - time.monotonic(), 0) if in_flight else None
        for source in select.select(sources, [], [], wait)[0]:
            due = time.monotonic() + delay_s
            for _ in range(BATCH):
                try:
                    packet = os.read(source, 65536)
                except BlockingIOError:
                    break
                target = devices.get(packet[DESTINATION]) if packet[0] >> 4 == 4 else None
                if target is not None and chance.random() >= loss:
                    in_flight.append((due, target, packet))
        now = time.monotonic()
        while in_flight and in_flight[0][0] <= now:
            _, target, packet = in_flight.popleft()
            try:
                os.write(target, packet)
            except OSError:
                pass  # that host has taken its interface down


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("namespaces", nargs="+", help="made with `ip netns add`")
    parser.add_argument("--round-trip-ms", type=float, default=40)
    parser.add_argument("--loss-percent", type=float, default=1, help="in each direction")
    parser.add_argument("--rate", help="a cap on what each host sends, as 100mbit")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    devices = {
        bytes([10, 77, 0, host]): plug(namespace, host, args.rate)
        for host, namespace in enumerate(args.namespaces, 1)
    }
    print("ready", flush=True)
    carry(devices, args.round_trip_ms / 2000, args.loss_percent / 100, random.Random(args.seed))


if __name__ == "__main__":
    main()
