"""What the tests of background and detached runs share."""

import os
import re
import subprocess
import sys
import time

NET = """
def halved(x):
    return x / 2

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(halved(x))

torch.manual_seed(0)
model = Net()
"""
# Each step draws random numbers, so that any disturbance shows in the weights.
TRAIN = """%%ddp {flags}
torch.manual_seed(rank)
ddp = DDP(model.to(device))
optimizer = torch.optim.Adam(ddp.parameters(), lr=0.01)
losses = []
for step in range({steps}):
    optimizer.zero_grad()
    loss = ddp(torch.randn(8, 4, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())
    nb_ddp.log(loss=loss.item())
    {each_step}
print("trained")
del ddp
"""
WEIGHTS = "[p.tolist() for p in {}.parameters()]"
UNTIL_GO = "while not os.path.exists('go'): time.sleep(0.02)"


def training(flags="", steps=20, each_step="pass"):
    return TRAIN.format(flags=flags, steps=steps, each_step=each_step)


def weights(nb, of="model"):
    return nb.value(WEIGHTS.format(of))


def shown(*cells):
    """The text of the newest view that these cells drew."""
    views = [it["content"].get("data", {}) for cell in cells for it in cell.messages]
    return [it["text/plain"] for it in views if "text/html" in it][-1]


def run_id(cell):
    return re.search(r"detached as (\w+)", shown(cell))[1]


def terminal(*words, env=None, status=0):
    command = [sys.executable, "-c", "import sys, nb_ddp.cli; sys.exit(nb_ddp.cli.main())", *words]
    done = subprocess.run(
        command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=90
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def eventually(condition, within=60):
    end = time.monotonic() + within
    while not (found := condition()):
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.05)
    return found
