"""The files that a run reads and writes, around a resume."""

import pytest
import twins
from test_loops import WRAP

pytestmark = [pytest.mark.any_pool, pytest.mark.slow]

ON_DISK = """
os.makedirs("images/cats", exist_ok=True)
for at in range(24):
    if not os.path.exists(name := f"images/cats/{at}.npy"): np.save(name, X[at].numpy())
if not os.path.exists("table.csv"): np.savetxt("table.csv", X.numpy())
class Images(Dataset):
    def __init__(self): self.names = sorted(os.listdir("images/cats"))
    def __len__(self): return len(self.names)
    def __getitem__(self, at): return np.load(f"images/cats/{self.names[at]}"), Y[at]
"""
READING = f"""{WRAP}table = torch.tensor(np.loadtxt("table.csv")).float()
for epoch in range(8):
    for x, y in DataLoader(Images(), 4, num_workers=1):
        losses.append(step(net, opt, x + table[0], y))
    torch.save(epoch, f"last{{rank}}.pt"); torch.load(f"last{{rank}}.pt")
"""
EDITS = {
    "the file `table.csv`": ("table.csv", lambda it: it.replace(b"1", b"2", 1)),
    "the file `images/cats/7.npy`": ("images/cats/7.npy", lambda it: it[:-1] + b"?"),
    "the folder `images/cats`": ("images/cats/new.npy", lambda _: b""),
}


def test_data_that_the_cell_has_read_from_disk_is_compared(kernel, ranks):
    two = f"--{ranks.kind}s 2"
    expected = twins.undisturbed(kernel, two, READING, ON_DISK)
    folder = twins.killed(kernel, two, READING, ON_DISK)
    for words, (name, edit) in EDITS.items():
        whole = (file := folder / name).exists() and file.read_bytes()
        file.write_bytes(edit(whole))
        twins.begin(kernel, ON_DISK, folder, seed=1)
        refusal = kernel.fails("%ddp resume", "StateError").traceback
        assert f"exactly: {words} has changed" in refusal and "from_checkpoint" in refusal
        file.write_bytes(whole) if whole else file.unlink()  # at another time, as a copy is
    twins.begin(kernel, ON_DISK, folder, seed=1)
    assert "changed" not in kernel.run("%ddp resume").text
    twins.assert_same(kernel, expected)


@pytest.mark.parametrize("auto", ["", "--auto"])
@pytest.mark.feature("auto")
def test_what_the_set_up_makes_only_once_is_made_again(kernel, ranks, auto):
    source = f"""{"" if auto else WRAP}
{"net = model.to(device); opt = torch.optim.SGD(net.parameters(), 0.1)" * bool(auto)}
own = os.environ.get("RANK", "")
log = open(f"log{{own}}.txt", "x"); os.symlink(f"log{{own}}.txt", f"link{{own}}.txt")
for count in range(45): print(step(net, opt, X[:8], Y[:8]), file=log)
log.close()
"""
    twins.assert_resumes_exactly(kernel, f"{auto} --{ranks.kind}s 2", source)
