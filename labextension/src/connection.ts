/** Notices when a page has missed some of its kernel's messages, and mends a dead connection. */

import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";

import { codeCells, hasEnded, showsUnfinished } from "./outputs";
import { send, TARGET } from "./requests";
import type { Request } from "./snapshot";

/** While anything runs, nb_ddp/views/sidebar.py sends a message every 2 s. */
const CHECK_EVERY_MS = 4000;
const FIRST_PATIENCE_MS = 2000;

/** Sends through a new connection, which lasts until the next check. */
export function sendThroughSpare(
  kernel: Kernel.IKernelConnection,
  request: Request,
): Kernel.IKernelConnection {
  const spare = kernel.clone({ handleComms: false });
  spare.connectionStatusChanged.connect(() => send(spare, request));
  window.setTimeout(() => spare.dispose(), CHECK_EVERY_MS);
  return spare;
}

/** `onLoss` gets the kernel's time, in seconds, until which nothing is missing. */
export function watchConnection(notebook: NotebookPanel, onLoss: (since: number) => void): void {
  const context = notebook.sessionContext;
  /** The last numbered message. There is none if the kernel has not loaded nb_ddp. */
  let last: { session: string; number: number; time: number } | null = null;
  let heard = 0;
  let heardAtCheck = 0;
  let patience = FIRST_PATIENCE_MS;

  context.iopubMessage.connect((_, message) => {
    heard++;
    const { session, date } = message.header;
    const data = KernelMessage.isCommMsgMsg(message) ? message.content.data : undefined;
    const number = data?.[`${TARGET}_number`];
    if (typeof number === "number") {
      if (last?.session === session && number !== last.number + 1) {
        onLoss(last.time);
      }
      last = { session, number, time: Date.parse(date) / 1000 };
    }
  }, notebook);

  context.connectionStatusChanged.connect((_, status) => {
    if (status === "connected" && last) {
      onLoss(last.time);
    }
  }, notebook);
  const forget = () => (last = null);
  context.kernelChanged.connect(forget, notebook);
  context.statusChanged.connect((_, status) => hasEnded(status) && forget(), notebook);

  const isExpecting = () =>
    codeCells(notebook).some(
      ({ model }) => model.executionState === "running" || showsUnfinished(model),
    );

  /** A kernel may be silent because it holds the GIL. Only one that a spare can hear is not. */
  function probe(kernel: Kernel.IKernelConnection): void {
    const heardBefore = heard;
    const spare = sendThroughSpare(kernel, { request: "ping" });
    const reconnectIfDeaf = () => {
      if (heard === heardBefore && !kernel.isDisposed) {
        heard++;
        patience *= 2; // in case the link is only slow, and busy with one large message
        kernel.reconnect().catch(() => undefined);
      }
    };
    spare.iopubMessage.connect(() => window.setTimeout(reconnectIfDeaf, patience));
  }

  const timer = window.setInterval(() => {
    const kernel = context.session?.kernel;
    if (!kernel || !last || !isExpecting()) {
      patience = FIRST_PATIENCE_MS;
    } else if (heard === heardAtCheck) {
      probe(kernel);
    }
    heardAtCheck = heard;
  }, CHECK_EVERY_MS);
  notebook.disposed.connect(() => window.clearInterval(timer));
}
