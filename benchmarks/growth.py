"""How a cell's time grows with ranks, bytes and the age of the pool."""

from stopwatch import PATIENCE, in_turns, kernel, median, once, spell

EMPTY = "%%ddp\ndist.barrier()"


def row(work, sizes, seconds):
    cells = ", ".join(f"{size}: {spell(each)}" for size, each in zip(sizes, seconds, strict=True))
    print(f"| {work} | {cells} | {seconds[-1] / seconds[0]:.1f} x |", flush=True)


def with_ranks(nb):
    sizes, cold, warm = (2, 4, 8, 16), [], []
    for ranks in sizes:
        nb.run("%ddp stop")
        cold.append(once(nb, f"%%ddp --cpus {ranks}\npass"))
        warm.append(median(nb, EMPTY, 30))
    row("Ranks, cold", sizes, cold)
    row("Ranks, a warm cell", sizes, warm)


def with_what_should_be_free():
    """Two pools take turns, since the machine's drift would pass for growth."""
    with kernel() as plain, kernel() as laden:
        for nb, cells in (plain, 10), (laden, 1000):
            for n in range(cells):
                nb.run(f"%%ddp --cpus 2\nvalue = {n}; dist.barrier()")
        row("Cells run before", (10, 1000), list(in_turns((plain, EMPTY), (laden, EMPTY))))
        laden.run("unread = torch.ones(10 << 28)", PATIENCE)
        row("GiB that no cell reads", (0, 10), list(in_turns((plain, EMPTY), (laden, EMPTY))))


def with_state(nb, work, sizes, making, reading):
    first, again = [], []
    for size in sizes:
        nb.run(f"state = {making.format(size)}", PATIENCE)
        first.append(once(nb, f"%%ddp\n{reading};"))
        again.append(median(nb, f"%%ddp\n{reading};", 3))
        nb.run("del state", PATIENCE)
        nb.run(EMPTY, PATIENCE)
    row(f"{work}, first read", sizes, first)
    row(f"{work}, unchanged", sizes, again)


def bare_writes(nb):
    """The floor of a first read: what the system takes to fill that much new shared memory."""
    write = """
        file, piece = os.memfd_create("floor"), memoryview(state.numpy()).cast("B")
        while piece: piece = piece[os.write(file, piece[:64 << 20]):]
        """
    sizes, seconds = (1, 10), []
    for size in sizes:
        nb.run(f"state = torch.ones({size} << 28)", PATIENCE)
        seconds.append(once(nb, write))
        nb.run("os.close(file); del state, piece", PATIENCE)
    row("GiB of tensor, copied to shared memory without nb_ddp", sizes, seconds)


def report():
    print("\n| Growth with | Time of a cell | Last over first |\n|---|---|---|")
    with_what_should_be_free()
    with kernel() as nb:
        with_ranks(nb)
        nb.run("%%ddp --cpus 2\npass")
        bare_writes(nb)
        with_state(nb, "GiB of tensor", (1, 10), "torch.ones({} << 28)", "len(state)")
