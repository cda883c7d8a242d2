"""The kernel's side of a pool.

    kernel -> warden -> torchrun agent -> ranks
       ^--------- a Unix socket each -------'

The warden outlives the kernel just long enough to end everything below it. Reader threads only
queue what arrives. The thread that runs the cell does all deciding and drawing.

`local.py` is the part that must be on the ranks' machine. On another host, a relay runs it in the
kernel's place: see `nb_ddp.hosts`.
"""
