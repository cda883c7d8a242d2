"""Takes the README's picture of a real run: `python scripts/screenshot.py [--dark] [FILE]`."""

import argparse
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/views/browser")]

from hosted import wheel  # noqa: E402
from jupyter_driver import Page, Server, chromium, install_wheel  # noqa: E402

SETUP = """
%load_ext nb_ddp
import time, torch, torch.nn as nn, torch.nn.functional as F, nb_ddp
from sklearn.datasets import load_digits
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from tqdm.auto import trange

torch.manual_seed(0)
images, labels = map(torch.tensor, load_digits(return_X_y=True))
data = TensorDataset(images.float() / 16, labels)
model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

def train_step(ddp, opt, x, y):
    logits = ddp(x)
    loss = F.cross_entropy(logits, y)
    opt.zero_grad()
    loss.backward()
    opt.step()
    return {"loss": loss, "accuracy": (logits.argmax(1) == y).float().mean()}

def read_slow_disk():
    time.sleep(600)
"""
TRAINING = """
%%ddp --cpus 4
ddp = DDP(model.to(device))
opt = torch.optim.AdamW(ddp.parameters(), lr=3e-3)
loader = DataLoader(data, 64, sampler=DistributedSampler(data), drop_last=True)
print(f"{len(loader)} batches per epoch on {device}")
for epoch in trange(30, desc="epochs", ncols=80, mininterval=0):
    loader.sampler.set_epoch(epoch)
    if rank == 2 and epoch == 18: read_slow_disk()
    for x, y in loader:
        nb_ddp.log(**train_step(ddp, opt, x.to(device), y.to(device)))
"""


def take(page: Page, file: Path) -> None:
    # A bare machine has no `system-ui`, and would fall back on a serif font.
    fonts = "'Liberation Sans', 'DejaVu Sans' !important"
    page.page.add_style_tag(content=f"* {{ --jp-ui-font-family: {fonts}; --body-font: {fonts} }}")
    page.command("nb_ddp:show")
    page.command("application:toggle-left-area")
    page.run(0)
    page.command("notebook:hide-cell-code")
    output = page.start(1)
    expect(output).to_contain_text("read_slow_disk")
    handle = page.page.locator("#jp-main-split-panel > .lm-SplitPanel-handle:visible").last
    handle.hover()
    page.page.mouse.down()
    page.page.mouse.move(975, 400)
    page.page.mouse.up()
    page.rank(2).get_by_role("button").first.click()
    expect(page.rank(2)).to_contain_text("Last output")
    page.page.mouse.move(600, 5)
    page.page.wait_for_timeout(3000)
    page.page.screenshot(path=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=ROOT / "docs" / "screenshot.png")
    parser.add_argument("--dark", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, chromium() as browser:
        server = Server(Path(name), install_wheel(wheel(Path(name)), Path(name)))
        try:
            server.write("digits.ipynb", SETUP, TRAINING)
            page = Page(browser, server, "lab/tree/digits.ipynb", 1350, 790, scale=1.5)
            page.page.emulate_media(color_scheme="dark" if arguments.dark else "light")
            take(page, arguments.file)
        finally:
            server.close()


if __name__ == "__main__":
    main()
