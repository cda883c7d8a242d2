/** Serves the runs' views, and marks those whose kernel is gone. See nb_ddp/views/rich.py. */

import type { CodeCell, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, KernelMessage } from "@jupyterlab/services";

import { send } from "./requests";

export type Output = Parameters<ICodeCellModel["outputs"]["add"]>[0];
type Content = Pick<KernelMessage.IDisplayDataMsg["content"], "data" | "metadata">;

interface Live {
  display_id: string;
  /** The session of the kernel's messages, which changes with each restart. */
  kernel: string;
}

export const codeCells = (notebook: NotebookPanel) =>
  notebook.content.widgets.filter(({ model }) => model.type === "code") as CodeCell[];

export const hasEnded = (status: Kernel.Status) =>
  status === "restarting" || status === "autorestarting" || status === "dead";

export const isUnfinished = (output: object) =>
  Boolean((output as { metadata?: { nb_ddp?: Live } }).metadata?.nb_ddp);

export const showsUnfinished = ({ outputs }: ICodeCellModel) =>
  Array.from({ length: outputs.length }, (_, index) => outputs.get(index)).some(isUnfinished);

/** Replaces each unfinished output for which `change` gives new content. */
function replaceLive(
  notebook: NotebookPanel,
  change: (live: Live, content: Content) => Content | false,
): void {
  for (const { outputs } of codeCells(notebook).map(({ model }) => model)) {
    for (let index = 0; index < outputs.length; index++) {
      const output = outputs.get(index);
      const live = output.metadata.nb_ddp as unknown as Live | undefined;
      const content = live && change(live, output.toJSON() as Content);
      if (content) {
        outputs.set(index, { output_type: "display_data", ...content });
      }
    }
  }
}

/** The lines and charts stay, under a new last line. A widget's output becomes empty. */
function ended({ data }: Content): Content {
  const page = new DOMParser().parseFromString(String(data["text/html"] ?? ""), "text/html");
  const status = page.querySelector<HTMLElement>(".nb-ddp-unfinished");
  if (!status) {
    return { data: {}, metadata: {} };
  }
  const words = status.dataset.ended ?? "";
  status.replaceWith(words);
  const lines = String(data["text/plain"]).split("\n").slice(0, -1);
  const plain = [...lines, `[ddp] ${words}`].join("\n");
  return { data: { "text/html": page.body.innerHTML, "text/plain": plain }, metadata: {} };
}

export function tendOutputs(notebook: NotebookPanel): void {
  const context = notebook.sessionContext;
  let session: string | null = null;
  const endAllBut = (kernel: string | null) =>
    replaceLive(notebook, (live, content) => live.kernel !== kernel && ended(content));

  context.statusChanged.connect((_, status) => {
    if (hasEnded(status)) {
      endAllBut(null);
    }
  }, notebook);
  context.iopubMessage.connect((_, message) => {
    const parent = message.parent_header;
    if ("msg_id" in parent && message.header.session !== session) {
      session = message.header.session;
      void notebook.context.ready.then(() => endAllBut(session));
    }
  }, notebook);

  notebook.node.style.setProperty("--nb-ddp-with-extension", "block");
  notebook.node.addEventListener("nb_ddp:leave", () =>
    send(context.session?.kernel, { request: "background" }),
  );
  notebook.node.addEventListener("nb_ddp:typeset", ({ target }) =>
    notebook.content.rendermime.latexTypesetter?.typeset(target as HTMLElement),
  );
}
