from contextlib import suppress
from ipaddress import ip_address

import psutil


def assert_only_loopback(processes):
    """Both ends of every socket that these processes have open, of which there must be some."""
    addresses = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for socket in process.net_connections("inet"):
                addresses |= {end.ip for end in (socket.laddr, socket.raddr) if end}
    plain = {ip_address(address.removeprefix("::ffff:")) for address in addresses}
    assert plain and all(address.is_loopback for address in plain), plain
