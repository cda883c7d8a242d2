/** Shows the cells that another page has run, such as this one before it was closed. */

import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage, type Session } from "@jupyterlab/services";

import { send, TARGET } from "./requests";

const SPARE_LASTS_MS = 4000;

type Output = Parameters<ICodeCellModel["outputs"]["add"]>[0];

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
  outputs: Output[];
  prompt: {
    header: KernelMessage.IInputReplyMsg["parent_header"];
    prompt: string;
    password: boolean;
  } | null;
}

const isUnfinished = (output: Output) => Boolean((output.metadata as { nb_ddp?: object })?.nb_ddp);

/** Leaves unchanged outputs alone, so that a widget or a selection in them survives. */
function showOutputs(model: ICodeCellModel, outputs: Output[], before: Output[] | undefined): void {
  const isContinued =
    before?.length === model.outputs.length &&
    before.every((old, index) => old.output_type === outputs[index]?.output_type);
  if (!isContinued) {
    model.outputs.clear();
    model.trusted = true; // all of it is the kernel's now, as after running the cell
  }
  outputs.forEach((output, index) => {
    if (index >= model.outputs.length) {
      model.outputs.add({ ...output });
    } else if (JSON.stringify(output) !== JSON.stringify(before?.[index])) {
      model.outputs.set(index, { ...output });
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

export function followTranscripts(notebook: NotebookPanel, sessions: Session.IManager): void {
  const { context, sessionContext } = notebook;
  const shown = new Map<string, Output[]>();

  /** A notebook from before nbformat 4.5 gets new ids each time that it opens. */
  function findCell({ cellId, source }: Transcript): Cell | undefined {
    const cells = notebook.content.widgets.filter(({ model }) => model.type === "code");
    return (
      cells.find(({ model }) => model.id === cellId) ??
      cells.find(({ model }) => model.sharedModel.getSource() === source)
    );
  }

  /** The cell, unless the saved notebook knows better than the kernel does. */
  function adoptCell(transcript: Transcript, kernel: Kernel.IKernelConnection): Cell | undefined {
    const { cellId, source, began, changed, isOver, outputs } = transcript;
    const saved = Date.parse(context.contentsModel?.last_modified ?? "") / 1000;
    const isShared = [...sessions.running()].filter((it) => it.kernel?.id === kernel.id).length > 1;
    if (!findCell(transcript) && saved < began && !isShared) {
      context.model.sharedModel.addCell({ cell_type: "code", id: cellId, source });
    }
    const cell = findCell(transcript);
    const own = (cell?.model as ICodeCellModel | undefined)?.outputs.toJSON() ?? [];
    if (saved > changed && isOver && ![...outputs, ...own].some(isUnfinished)) {
      return undefined;
    }
    if (cell && saved < began && !edited.has(cell.model.id)) {
      cell.model.sharedModel.setSource(source);
    }
    return cell;
  }

  const edited = new Set<string>();
  notebook.node.addEventListener(
    "keydown",
    () => {
      edited.add(notebook.content.activeCell?.model.id ?? "");
    },
    true,
  );

  function show(transcript: Transcript, kernel: Kernel.IKernelConnection): void {
    const before = shown.get(transcript.id);
    const cell = before ? findCell(transcript) : adoptCell(transcript, kernel);
    if (cell) {
      const model = cell.model as ICodeCellModel;
      showOutputs(model, transcript.outputs, before);
      shown.set(transcript.id, transcript.outputs);
      model.executionCount = transcript.isOver ? transcript.count : null;
      Object.assign(model, { executionState: transcript.isOver ? "idle" : "running" });
      showPrompt(cell, transcript, kernel);
    }
  }

  function recall(through = sessionContext.session?.kernel): void {
    send(through, { request: "recall", client: sessionContext.session?.kernel?.clientId ?? "" });
  }

  /** A new page holds its messages to a busy kernel back for 3 s. A spare connection does not. */
  function recallSoon(): void {
    const spare = sessionContext.session?.kernel?.clone({ handleComms: false });
    spare?.connectionStatusChanged.connect(() => recall(spare));
    window.setTimeout(() => spare?.dispose(), SPARE_LASTS_MS);
  }

  sessionContext.connectionStatusChanged.connect(() => recall(), notebook);
  sessionContext.kernelChanged.connect(recallSoon, notebook);
  recallSoon();
  sessionContext.statusChanged.connect((_, status) => {
    if (status === "restarting" || status === "autorestarting" || status === "dead") {
      notebook.node.querySelectorAll(".nb-ddp-prompt").forEach((box) => box.remove());
    }
  }, notebook);
  sessionContext.iopubMessage.connect((_, message) => {
    const kernel = sessionContext.session?.kernel;
    const data = KernelMessage.isCommMsgMsg(message) ? message.content.data : undefined;
    const transcript = data?.[`${TARGET}_transcript`] as unknown as Transcript | undefined;
    if (kernel && transcript && transcript.client !== kernel.clientId) {
      void context.ready.then(() => show(transcript, kernel));
    }
  }, notebook);
}
