import contextlib
import ctypes
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nb_ddp.base import buffers, system
from nb_ddp.base.buffers import BufferReader, BufferWriter
from nb_ddp.base.channel import Channel
from nb_ddp.state.kinds.memory import copy_to


def test_messages_and_descriptors_arrive_in_order():
    rng = random.Random(0)
    sender, receiver = map(Channel, socket.socketpair())
    sent = [(rng.randbytes(rng.choice([0, 1, 9, 70_000, 900_000])), n % 3) for n in range(60)]
    with open(__file__) as file:
        for data, count in sent:
            sender.send(data, [file.fileno()] * count)
    for data, count in sent:
        with contextlib.closing(receiver.receive()) as delivery:
            assert delivery.message == data
            assert [os.pread(fd, 6, 0) for fd in delivery.descriptors] == [b"import"] * count
    sender.close()
    assert receiver.receive() is None
    receiver.close()


def test_small_messages_keep_their_place_when_the_socket_is_full():
    sender, receiver = map(Channel, socket.socketpair())

    def messages(seed):
        rng = random.Random(seed)
        sizes = rng.choices([5, 1900, 2100, 90_000], [60, 60, 2, 1], k=1500)
        return [(seed, rng.randbytes(size)) for size in sizes]

    for number in range(2000):  # nobody reads yet
        sender.send(number)
    assert [receiver.receive().message for _ in range(2000)] == list(range(2000))
    with ThreadPoolExecutor(3) as threads:
        for seed in range(3):
            threads.submit(list, map(sender.send, messages(seed)))
        arrived = [receiver.receive().message for _ in range(4500)]
    assert all([it for it in arrived if it[0] == seed] == messages(seed) for seed in range(3))
    sender.close()
    receiver.close()


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_child_cannot_speak_for_its_parent():
    sender, receiver = map(Channel, socket.socketpair())
    if not (child := os.fork()):
        sender.send("child")
        os._exit(0)
    os.waitpid(child, 0)
    sender.send("parent")
    assert receiver.receive().message == "parent"
    sender.close()
    receiver.close()


def test_half_a_message_is_the_end():
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall((100).to_bytes(8) + b"abc")
    with contextlib.closing(Channel(ours)) as channel:
        assert channel.receive() is None


def test_buffers_read_back_and_writes_stay_private():
    rng = random.Random(1)
    sizes = [0, 1, 16_383, 16_384, 100_001, 9 << 20]
    contents = [rng.randbytes(rng.choice(sizes)) for _ in range(20)]
    with contextlib.closing(BufferWriter()) as out:
        chunks = [[memoryview(data)[:7], memoryview(data)[7:]] for data in contents]
        blobs = [out.put(two, sum(map(len, two)), rng.random() < 0.5) for two in chunks]
        first, second = (BufferReader(out.descriptors, share=True) for _ in range(2))
    for blob, data in zip(blobs, contents, strict=True):
        assert bytes(first.view(blob)) == data
        first.view(blob)[:] = bytes(len(data))
        assert bytes(second.view(blob)) == data


@pytest.mark.parametrize("cores", [1, 2, 3, 64])
def test_striped_buffers_read_back_whole_and_in_pieces(cores, monkeypatch):
    monkeypatch.setattr(system, "usable_cores", lambda: cores)
    monkeypatch.setattr(buffers, "CHUNK", 50_000)
    monkeypatch.setattr(buffers, "_STRIPED_FROM", 20_000)
    rng, progress = random.Random(cores), []
    sizes = [0, 1, 19_999, 20_000, 100_000, 100_001, 150_001, 200_002, 1_000_003]
    contents = [rng.randbytes(size) for size in rng.sample(sizes * 2, 18)]
    with contextlib.closing(BufferWriter(progress.append)) as out:
        blobs = [out.put_striped(memoryview(data)) for data in contents]
        reader = BufferReader(out.descriptors, share=True)
        assert len(out.descriptors) == min(cores, 4)
    assert progress[-1] == sum(len(data) for data in contents if len(data) > 1)
    for blob, data in zip(blobs, contents, strict=True):
        assert reader.view(blob) == data and reader.lasting(blob) is None
        target = ctypes.create_string_buffer(len(data) + 1)
        copy_to(ctypes.addressof(target), reader.pieces(blob))
        assert target.raw == data + b"\0"
