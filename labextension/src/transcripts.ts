/** Shows the cells whose messages this page has missed, as while it was closed or cut off. */

import type { Cell, CodeCell, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage, type Session } from "@jupyterlab/services";

import { sendThroughSpare, watchConnection } from "./connection";
import { codeCells, hasEnded, isUnfinished, type Output, showsUnfinished } from "./outputs";
import { send, TARGET } from "./requests";
import type { Request } from "./snapshot";
import { withOwnView } from "./views";

/** A cell's last messages travel on another channel than a reply, and may come after it. */
const STRAGGLERS_MS = 2000;

/** nb_ddp/views/transcripts.py makes these. Times are in seconds since 1970. */
interface Transcript {
  id: string;
  client: string;
  cellId: string;
  source: string;
  count: number | null;
  began: number;
  changed: number;
  isOver: boolean;
  /** The page that ran the cell has missed some of its messages. */
  isMissed: boolean;
  outputs: Output[];
  prompt: {
    header: KernelMessage.IInputReplyMsg["parent_header"];
    prompt: string;
    password: boolean;
  } | null;
}

/** Two views of one notebook share their cells' models. */
const shown = new WeakMap<ICodeCellModel, Transcript>();

const sourceOf = (model: ICodeCellModel) => model.sharedModel.getSource();

/** Undefined in a cell that this page has not run. */
const futureOf = (cell: CodeCell) => cell.outputArea.future as Kernel.IShellFuture | undefined;

/** Leaves unchanged outputs alone, so that a widget or a selection in them survives. */
function showOutputs(model: ICodeCellModel, outputs: Output[], before: Output[]): void {
  // Only `add` applies a stream's carriage returns, so a stream can only grow, and only the last.
  const canBecome = (old: Output, index: number) =>
    old.output_type === outputs[index]?.output_type &&
    (old.text === outputs[index].text ||
      (index + 1 === before.length &&
        old.name === outputs[index].name &&
        `${outputs[index].text}`.startsWith(`${old.text}`)));
  const kept = before.length === model.outputs.length && before.every(canBecome) ? before : [];
  if (!kept.length) {
    model.outputs.clear();
    model.trusted = true; // all of it is the kernel's now, as after running the cell
  }
  outputs.forEach((output, index) => {
    const old = kept[index];
    if (!old) {
      model.outputs.add(withOwnView(output));
    } else if (old.text !== output.text) {
      model.outputs.add({ ...output, text: `${output.text}`.slice(`${old.text}`.length) });
    } else if (JSON.stringify(output) !== JSON.stringify(old)) {
      model.outputs.set(index, withOwnView(output));
    }
  });
}

function showPrompt(cell: Cell, { prompt }: Transcript, kernel: Kernel.IKernelConnection): void {
  const old = cell.node.querySelector<HTMLElement>(".nb-ddp-prompt");
  if (old?.dataset.id === prompt?.header.msg_id) {
    return;
  }
  old?.remove();
  if (prompt) {
    const box = Object.assign(document.createElement("div"), { className: "nb-ddp-prompt" });
    const label = box.appendChild(document.createElement("label"));
    const input = Object.assign(document.createElement("input"), { className: "jp-Stdin-input" });
    input.type = prompt.password ? "password" : "text";
    label.append(prompt.prompt, input);
    box.dataset.id = prompt.header.msg_id;
    box.dataset.lmSuppressShortcuts = "true";
    input.onkeydown = (event) => {
      if (event.key === "Enter" && !event.isComposing) {
        input.disabled = true;
        kernel.sendInputReply({ status: "ok", value: input.value }, prompt.header);
      }
    };
    cell.node.append(box);
    input.focus();
  }
}

function show(cell: CodeCell, transcript: Transcript, kernel: Kernel.IKernelConnection): void {
  const { model } = cell;
  const before = shown.get(model);
  const future = futureOf(cell);
  if (future) {
    // From now on the transcript alone writes into this cell.
    future.onIOPub = future.onStdin = () => undefined;
  }
  if (transcript.isOver) {
    future?.dispose();
  }
  if (before?.id !== transcript.id || before.changed < transcript.changed) {
    showOutputs(model, transcript.outputs, before?.id === transcript.id ? before.outputs : []);
    shown.set(model, transcript);
    model.executionCount = transcript.isOver ? transcript.count : null;
    model.executionState = transcript.isOver ? "idle" : "running";
  }
  showPrompt(cell, transcript, kernel);
}

/** A request that was itself lost has no transcript, and would wait for ever. */
async function endLostRequests(notebook: NotebookPanel): Promise<void> {
  const waiting = codeCells(notebook).map((cell) => ({ cell, future: futureOf(cell) }));
  await notebook.sessionContext.session?.kernel?.requestKernelInfo(); // it queues behind them
  await new Promise((resolve) => window.setTimeout(resolve, STRAGGLERS_MS));
  for (const { cell, future } of waiting) {
    if (!cell.isDisposed && cell.model.executionState === "running") {
      future?.dispose();
    }
  }
}

export function followTranscripts(notebook: NotebookPanel, sessions: Session.IManager): void {
  const { context, sessionContext } = notebook;
  /** The cells' texts by their ids, as the file or the kernel gave them. */
  const givenSources = new Map<string, string>();
  /** This page's id of a cell, by the kernel's. */
  const ownIds = new Map<string, string>();
  /** When the file that this page opened was saved. */
  let saved = 0;
  /** Its outputs are older than that if something else than a live page has written it. */
  let outputsSaved = Infinity;
  const opened = context.ready.then(() => {
    saved = Date.parse(context.contentsModel?.last_modified ?? "") / 1000 || 0;
    codeCells(notebook).forEach(({ model }) => givenSources.set(model.id, sourceOf(model)));
  });

  function sharesKernel(): boolean {
    const own = sessionContext.session;
    return [...sessions.running()].some(
      (it) => it.kernel?.id === own?.kernel?.id && it.id !== own?.id,
    );
  }

  /** A notebook from before nbformat 4.5 gets new ids each time that it opens. */
  function findCell({ cellId, source }: Transcript): CodeCell | undefined {
    const id = ownIds.get(cellId) ?? cellId;
    const taken = new Set(ownIds.values());
    const cells = codeCells(notebook);
    const isLike = ({ model }: CodeCell) => sourceOf(model) === source && !taken.has(model.id);
    const cell =
      cells.find(({ model }) => model.id === id) ??
      (givenSources.has(id) || sharesKernel() ? undefined : cells.find(isLike));
    if (cell) {
      ownIds.set(cellId, cell.model.id);
    }
    return cell;
  }

  /** Another page's cell, unless this page or the saved notebook knows better than the kernel. */
  function adoptCell(transcript: Transcript): CodeCell | null {
    const { id, cellId, source, began, changed, isOver, outputs } = transcript;
    const isNew = !findCell(transcript) && !givenSources.has(ownIds.get(cellId) ?? cellId);
    if (isNew && saved < began && !sharesKernel()) {
      context.model.sharedModel.addCell({ cell_type: "code", id: cellId, source });
      givenSources.set(cellId, source);
    }
    const cell = findCell(transcript);
    if (!cell || Date.parse(futureOf(cell)?.msg.header.date ?? "") / 1000 > began) {
      return null;
    }
    const { model } = cell;
    if (shown.get(model)?.id === id) {
      return cell;
    }
    if (Math.min(saved, outputsSaved) > changed && isOver && !outputs.some(isUnfinished)) {
      if (!showsUnfinished(model)) {
        return null;
      }
      outputsSaved = changed;
    }
    const isUnedited = givenSources.get(model.id) === sourceOf(model);
    if (saved < began && isUnedited && sourceOf(model) !== source) {
      model.sharedModel.setSource(source);
      givenSources.set(model.id, source);
    }
    return cell;
  }

  function take(transcript: Transcript, kernel: Kernel.IKernelConnection): void {
    const { id, client, isMissed } = transcript;
    const isIts = (cell: CodeCell) =>
      (futureOf(cell)?.msg.header.msg_id ?? shown.get(cell.model)?.id) === id;
    const cell =
      client === kernel.clientId
        ? isMissed && codeCells(notebook).find(isIts)
        : adoptCell(transcript);
    if (cell) {
      show(cell, transcript, kernel);
    }
  }

  /** A recall can be lost too, so it is repeated until the kernel has heard it. */
  const unheard = new Set<Request>();
  function sendRecalls(): void {
    for (const request of unheard) {
      void send(sessionContext.session?.kernel, request).then(
        (is) => is && unheard.delete(request),
      );
    }
  }

  function recall(since: number, includesOwn: boolean): Request {
    const client = sessionContext.session?.kernel?.clientId ?? "";
    const request = { request: "recall", client, since, includesOwn } as const;
    unheard.add(request);
    sendRecalls();
    return request;
  }

  async function recallAtFirst(): Promise<void> {
    await opened;
    unheard.clear();
    const kernel = sessionContext.session?.kernel;
    if (kernel) {
      const since = codeCells(notebook).some(({ model }) => showsUnfinished(model)) ? 0 : saved;
      // A new page holds its messages to a busy kernel back for 3 s. A spare connection does not.
      sendThroughSpare(kernel, recall(since, false));
    }
  }

  const removePrompts = () =>
    notebook.node.querySelectorAll(".nb-ddp-prompt").forEach((box) => box.remove());

  void recallAtFirst();
  sessionContext.kernelChanged.connect(recallAtFirst, notebook);
  sessionContext.connectionStatusChanged.connect(sendRecalls, notebook);
  watchConnection(notebook, (since) => {
    removePrompts(); // one whose answer was lost comes again
    recall(since, true);
    endLostRequests(notebook).catch(() => undefined); // a restart ends them too
  });
  sessionContext.statusChanged.connect((_, status) => {
    if (hasEnded(status)) {
      removePrompts();
      codeCells(notebook).forEach(({ model }) => (model.executionState = "idle"));
    }
  }, notebook);
  sessionContext.iopubMessage.connect((_, message) => {
    const kernel = sessionContext.session?.kernel;
    const data = KernelMessage.isCommMsgMsg(message) ? message.content.data : undefined;
    const transcript = data?.[`${TARGET}_transcript`] as unknown as Transcript | undefined;
    if (kernel && transcript) {
      void opened.then(() => take(transcript, kernel));
    }
  }, notebook);
}
