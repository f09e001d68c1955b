"""Ports on loopback for the servers that the tests start. Run as a script, it prints one."""

import socket


def reserve_port() -> int:
    """A port that the kernel gives to nobody else for a minute.

    A port that was only found to be free could be picked again before the server binds it. This
    one is left in TIME_WAIT, so only a server that names it and sets SO_REUSEADDR can have it.
    """
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = server.getsockname()
        with socket.create_connection(address):
            # The end that closes first is the one that stays in TIME_WAIT.
            server.accept()[0].close()
    return int(address[1])


if __name__ == "__main__":
    print(reserve_port())
