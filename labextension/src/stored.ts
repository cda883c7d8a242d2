/** Finds a notebook's stored runs when its kernel has not loaded nb_ddp. */

import type { Kernel } from "@jupyterlab/services";

const LISTING = `
import json
from nb_ddp.jupyter import waiting
print(json.dumps(waiting.sentences()))`;

// The runs are on the kernel's host, which need not be the server's. A process of its own reads
// them, so that the kernel imports nothing of ours. With -P, no file beside the notebook is run.
const EXPRESSION = `__import__("IPython").display.JSON(__import__("json").loads((
  __import__("subprocess").run(
    [__import__("sys").executable, "-P", "-c", ${JSON.stringify(LISTING)}],
    capture_output=True, timeout=15,
  ).stdout or "[]"
).splitlines()[-1]))`;

/** A sentence for each run that waits for this notebook. None if the kernel lacks nb_ddp. */
export async function storedRuns(kernel: Kernel.IKernelConnection): Promise<string[]> {
  // A silent request has no execution count, and no place in the history.
  const { content } = await kernel.requestExecute({
    code: "",
    silent: true,
    store_history: false,
    allow_stdin: false,
    user_expressions: { runs: EXPRESSION },
  }).done;
  const values = content.status === "ok" ? content.user_expressions : undefined;
  const found = (values?.runs as { data?: Record<string, unknown> })?.data?.["application/json"];
  return Array.isArray(found) ? found.map(String) : [];
}
