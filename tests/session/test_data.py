"""Big data, and data sets on disk, between real processes."""

import re

import psutil
import pytest


@pytest.mark.slow
def test_hugging_face_data_sets(new_notebook):
    nb = new_notebook(env={"HF_DATASETS_DISABLE_PROGRESS_BARS": "1"})
    nb.run(
        """
        import datasets
        rows = datasets.Dataset.from_dict({"x": list(range(10))}).with_format("torch")
        rows.save_to_disk("rows"); on_disk = datasets.load_from_disk("rows").select([3, 1])
        """
    )
    nb.run("%%ddp --cpus 1\npart = rows.shard(2, 1); first = on_disk[0]['x']")
    assert nb.value("part[0]['x'].item(), first.item()") == (5, 3)
    assert not re.search("sent|back", nb.run("%%ddp\nrows[0], on_disk[0], part[0];").text)


def test_big_data_is_shared_copy_on_write_and_sent_once(nb):
    nb.run("%ddp restart")  # what earlier tests imported would count as a big mapping
    nb.run("import numpy as np; t = torch.ones(32 << 20); a = np.ones(16 << 20)")
    pids = nb.on_ranks("os.getpid()")

    def private():
        return [psutil.Process(pid).memory_full_info().uss for pid in pids]

    before = private()
    assert "sent: a, t (256.0 MiB)" in nb.run("%%ddp\nt.sum(), a.sum();").text
    assert all(now - then < 64 << 20 for now, then in zip(private(), before, strict=True))
    maps = {m.path for pid in pids for m in psutil.Process(pid).memory_maps() if m.rss > 200 << 20}
    assert maps == {"/memfd:nb_ddp"}  # and so not in /dev/shm
    cell = nb.run(
        "%%ddp\nif rank == 1: t[0] = 5; a[0] = 5\ndist.barrier(); print(t[0].item(), a[0])"
    )
    assert (cell.lines(0), cell.lines(1)) == (["1.0 1.0"], ["5.0 5.0"])
    assert not re.search("sent|back", cell.text)
    assert "`.clone()`" in nb.fails("%%ddp\nt.resize_(64 << 20)", "RankError").traceback


def test_a_memmap_travels_as_its_file(nb):
    nb.run(
        "import numpy as np; np.save('m.npy', np.arange(9)); m = np.load('m.npy', 'r'); v = m[4:]"
    )
    assert nb.on_ranks("type(m).__name__, int(m[2]), int(v[0])") == [("memmap", 2, 4)] * 2


def test_a_long_transfer_reports_progress(nb):
    nb.run(
        """
        from unittest import mock
        from nb_ddp.pool.exchange import Exchange
        t, seen = torch.zeros(48 << 20), set()
        def note(_):
            record = nb_ddp.jupyter.current.session().running
            seen.add((record.activity, record.progress and round(record.progress, 1)))
        with mock.patch.object(Exchange, "redraw_if_due", note):
            get_ipython().run_cell_magic("ddp", "", "t;")
        """
    )
    assert {("sending 192.0 MiB", share) for share in (0.3, 0.7, 1.0)} <= nb.value("seen")


def test_what_cannot_fit_is_refused_first(nb):
    nb.run("import numpy as np; from unittest import mock; huge = np.zeros(1 << 28, 'u1')")
    cell = nb.fails(
        """
        with mock.patch("nb_ddp.base.system.free_memory", lambda: 100 << 20):
            get_ipython().run_cell_magic("ddp", "", "print(len(huge))")
        """,
        "StateError",
    )
    assert "sending huge needs 256.0 MiB of memory, and 100.0 MiB is free" in cell.traceback
