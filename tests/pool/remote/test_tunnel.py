"""The framing between the kernel's bridge and a host's relay."""

import os
import random

import pytest

from nb_ddp.base import system
from nb_ddp.base.channel import Delivery
from nb_ddp.pool.remote.tunnel import Tunnel


@pytest.fixture
def ends():
    (there, out), (back, answers) = os.pipe(), os.pipe()
    near, far = Tunnel(back, out, patience=20), Tunnel(there, answers, patience=20)
    yield near, far
    for tunnel, reading in ((near, back), (far, there)):
        tunnel.close()
        os.close(reading)


def file_of(data):
    descriptor = system.anonymous_file()
    os.write(descriptor, data)
    return descriptor


@pytest.mark.parametrize("seed", range(3))
def test_messages_and_files_arrive_whole_and_in_order(ends, seed):
    near, far = ends
    chance = random.Random(seed)

    def blob():
        return chance.randbytes(
            max(0, chance.choice([0, 1 << 18, 1 << 19]) + chance.randint(-30, 3))
        )

    sent = [(blob(), [blob() for _ in range(chance.randrange(3))]) for _ in range(30)]
    for message, files in sent:
        near.send(Delivery(message, [file_of(each) for each in files]))
    for expected, delivery in zip(sent, far.deliveries(), strict=False):
        files = [os.pread(each, 1 << 20, 0) for each in delivery.descriptors]
        delivery.close()
        assert (delivery.message, files) == expected
    near.close()
    assert list(far.deliveries()) == []


def test_an_urgent_message_overtakes_a_transfer(ends):
    near, far = ends
    near.send(Delivery("bulk", [file_of(bytes(8 << 20))]))
    near.send(Delivery("stop"), is_urgent=True)
    deliveries = far.deliveries()
    first, second = next(deliveries), next(deliveries)
    assert (first.message, second.message) == ("stop", "bulk")
    assert os.fstat(second.descriptors[0]).st_size == 8 << 20
    second.close()


def test_silence_and_foreign_bytes_end_the_stream():
    reading, writing = os.pipe()
    tunnel = Tunnel(reading, os.open(os.devnull, os.O_WRONLY), patience=0.05)
    with pytest.raises(TimeoutError):
        next(tunnel.deliveries())
    os.write(writing, b"slurmstepd: error")
    with pytest.raises(OSError, match="something else wrote into the stream"):
        next(tunnel.deliveries())
    tunnel.close()
    os.close(reading)
    os.close(writing)
