import os
import queue
import socket
import time

from nb_ddp.base.readers import Readers


def test_a_reader_does_not_wait_on_the_next_owner_of_its_descriptor():
    """It would never wake, and would keep the new file open: a subprocess's pipe would not end."""
    own, peer = socket.socketpair()
    reading, writing = os.pipe()
    readers, answers = Readers(), queue.SimpleQueue()
    readers.start(lambda: answers.put(readers.await_data(own)))
    time.sleep(0.2)
    number = own.detach()
    os.dup2(reading, number)  # closes the socket, and gives its number to the pipe
    try:
        peer.close()
        assert answers.get(timeout=10) is True
    finally:
        readers.end()
        for descriptor in (reading, writing, number):
            os.close(descriptor)
