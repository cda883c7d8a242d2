"""A database that a run writes to has each step once after a resume."""

import contextlib
import sqlite3
import time

import pytest
import twins
from test_loops import WRAP

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

STEP = "step(net, opt, X[:8], Y[:8])"
TABLE = "CREATE TABLE IF NOT EXISTS log (id INTEGER PRIMARY KEY AUTOINCREMENT, at, loss)"
ADD = "INSERT INTO log VALUES (NULL, ?, ?)"
SQLITE = {
    "each row is committed": f"""
db = sqlite3.connect(NAME); db.execute("{TABLE}")
for at in range(45):
    db.execute("{ADD}", (at, {STEP})); db.commit()
found = db.execute("SELECT * FROM log").fetchall(); db.close(); del db
""",
    "a cursor with a write-ahead log, and rows that are not committed": f"""
cursor = sqlite3.connect(NAME).cursor(); cursor.execute("PRAGMA journal_mode=WAL").fetchall()
cursor.execute("DROP TABLE IF EXISTS log"); cursor.execute("{TABLE}")
for at in range(45):
    cursor.execute("{ADD}", (at, {STEP}))
    if at % 15 == 14: cursor.connection.commit()
found = cursor.execute("SELECT * FROM log").fetchall(); cursor.connection.close(); del cursor
""",
    "in memory": f"""
db = sqlite3.connect(":memory:"); db.row_factory = lambda _, row: dict(enumerate(row))
db.execute("{TABLE}")
for at in range(45): db.execute("{ADD}", (at, {STEP}))
found = db.execute("SELECT * FROM log").fetchall(); del db
""",
    "a connection for each row": f"""
def ask(*words):
    with contextlib.closing(sqlite3.connect(NAME)) as db, db: return db.execute(*words).fetchall()
ask("{TABLE}")
for at in range(45): ask("{ADD}", (at, {STEP}))
found = ask("SELECT * FROM log")
""",
}
HDF5 = f"""
store = h5py.File(NAME, "w")
curve = store.create_dataset("all/curve", (0,), maxshape=(None,), compression="gzip")
fixed = store.create_dataset("fixed", (45,)); store["latest"] = h5py.SoftLink("/fixed")
for at in range(45):
    store[f"steps/at{{at}}"] = fixed[at] = store.attrs["last"] = loss = {STEP}
    curve.resize((at + 1,)); curve[at] = loss
store.close(); del curve, fixed
with h5py.File(NAME) as store:
    steps = {{name: it[()] for name, it in store["steps"].items()}}
    found = store["all/curve"][:], store["latest"][:], store.attrs["last"], steps
del store
"""
IMPORTS = "import contextlib, sqlite3, h5py\n"


def cell(source, flags):
    if flags:
        start = "net = model.to(device); opt = torch.optim.Adam(net.parameters(), 0.01)\n"
        return IMPORTS + start + source.replace("NAME", "'log.db'")
    return IMPORTS + WRAP + source.replace("NAME", "f'log{rank}.db'")


@pytest.mark.parametrize("flags", ["", "--auto"])
@pytest.mark.parametrize("shape", [*SQLITE, "HDF5"])
@pytest.mark.feature("auto")
def test_a_database_has_each_step_once(kernel, ranks, flags, shape):
    source = cell(SQLITE.get(shape, HDF5), flags)
    twins.assert_resumes_exactly(kernel, f"{flags} --{ranks.kind}s 2", source)
    assert kernel.value("len(found[0] if isinstance(found, tuple) else found)") == 45


def test_ranks_that_share_a_database_have_each_row_once(kernel, ranks):
    source = f"""{IMPORTS}{WRAP}
db = sqlite3.connect("log.db", timeout=30); db.execute("{TABLE}")
for at in range(45):
    db.execute("{ADD}", (2 * at + rank, {STEP})); db.commit()
dist.barrier(); found = db.execute("SELECT at, loss FROM log ORDER BY at").fetchall(); del db
"""
    twins.assert_resumes_exactly(kernel, f"--{ranks.kind}s 2", source)


def test_rows_that_others_have_added_are_never_lost(kernel, ranks):
    source = cell(SQLITE["each row is committed"], "")
    folder = twins.killed(kernel, f"--{ranks.kind}s 2", source)
    time.sleep(1.5)
    with contextlib.closing(sqlite3.connect(folder / "log0.db")) as db, db:
        db.execute(ADD, ("theirs", 0))
    twins.begin(kernel, "", folder, seed=1)
    said = kernel.fails("%ddp resume", "RankError").traceback
    assert "cannot put back the file `log0.db`" in said and "`from_checkpoint` has" in said
    assert kernel.value("int(from_checkpoint['model'][1].num_batches_tracked)") >= 20
    twins.begin(kernel, "", folder, seed=1)
    kernel.run("%ddp resume --force")
    assert {it[1] for it in kernel.value("found")} == {"theirs", *range(45)}
