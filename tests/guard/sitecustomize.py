"""Every Python that the tests start loads this, and then refuses any address but loopback."""

import ipaddress
import os
import socket
import sys


def is_local(host):
    if isinstance(host, bytes):
        host = host.decode()
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host in (None, "", "localhost", socket.gethostname())
    return address.is_loopback or address.is_unspecified


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if not is_local(host):
        # Noted in a file too, since a library may swallow the error.
        with open(os.environ["GUARD_LOG"], "a") as log:
            print(event, host, sys.argv, file=log)
        raise PermissionError(f"Tests may reach only the loopback address, not {host}.")


sys.addaudithook(refuse_other_hosts)
