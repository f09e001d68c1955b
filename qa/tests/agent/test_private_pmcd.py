"""qa/private-pmcd, of which the tests start many at once."""

import socket

import pytest

from harness.ports import reserve_port


def test_a_reserved_port_is_given_to_nobody_else():
    reserved = {reserve_port() for _ in range(100)}
    assert len(reserved) == 100
    # Of so many picks, dozens would be among ports that were only found to be free.
    for _ in range(5000):
        with socket.create_server(("127.0.0.1", 0)) as other:
            assert other.getsockname()[1] not in reserved
    with socket.socket() as other, pytest.raises(OSError, match="in use"):
        other.bind(("127.0.0.1", reserved.pop()))


def test_pmcd_listens_on_its_reserved_port(pmcd):
    pmcd.start()
    address = f"127.0.0.1:{pmcd.env['PMCD_PORT']}"
    answer = pmcd.run("pminfo", "-h", address, "-f", "hwperf.pid").stdout
    assert f"value {pmcd.agent_pid()}\n" in answer
