"""Where this rank is. It is read once, since `--auto` hides these variables from a cell."""

import os

RANK, LOCAL_RANK = (int(os.environ.get(each, 0)) for each in ("RANK", "LOCAL_RANK"))
ON_THIS_HOST = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
STORE = os.environ.get("MASTER_ADDR", ""), int(os.environ.get("MASTER_PORT", 0))
