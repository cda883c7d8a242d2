import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

import type { Pool, Request, Run, Snapshot } from "./snapshot";

const TARGET = "nb_ddp";
const RESTARTED = "The kernel was restarted, and its pool ended with it.";
const DIED = "The kernel died, and its pool ended with it.";

/** What is known about one notebook's pool. It sends comm messages, and never any code. */
export class Watcher {
  readonly changed = new Signal<this, void>(this);
  pool: Pool | null = null;
  run: Run | null = null;
  /** The answer to the last request, or why the pool is gone. */
  report = "";
  /** A request that the kernel has not got to yet. */
  pending: Request | null = null;
  /** The kernel has loaded nb_ddp, and so can take requests. */
  private commId: string | null = null;
  /** A kernel that is being restarted may tell of its pool for some seconds more. */
  private endedCommId: string | null = null;
  private kernelSession: string | null = null;
  private receivedAt = 0;

  constructor(readonly notebook: NotebookPanel) {
    const context = notebook.sessionContext;
    context.iopubMessage.connect((_, message) => this.receive(message), this);
    context.connectionStatusChanged.connect(() => this.reconnect(), this);
    context.kernelChanged.connect(() => {
      this.forget("");
      this.reconnect();
    }, this);
    context.statusChanged.connect((_, status) => {
      if (status === "restarting") {
        this.endedCommId = this.commId ?? this.endedCommId;
        this.forget(RESTARTED);
      } else if (status === "autorestarting" || status === "dead") {
        // A death is first announced as a restart.
        this.report = this.report === RESTARTED ? DIED : this.report;
        this.forget(DIED);
      }
    }, this);
    this.reconnect();
  }

  get kernel(): Kernel.IKernelConnection | null {
    return this.notebook.sessionContext.session?.kernel ?? null;
  }

  get isConnected(): boolean {
    return this.kernel?.connectionStatus === "connected";
  }

  get isLoaded(): boolean {
    return this.commId !== null;
  }

  /** Seconds since the last snapshot. */
  get age(): number {
    return (Date.now() - this.receivedAt) / 1000;
  }

  /** Keeps an idle pool's figures coming for a while. A busy kernel sends them unasked. */
  watch(): void {
    if (this.pool && this.kernel?.status === "idle") {
      this.send("watch");
    }
  }

  /** The kernel takes a request between cells, so a run must be interrupted for its pool to end. */
  async request(request: Request): Promise<void> {
    this.pending = request;
    this.report = "";
    this.changed.emit();
    if (this.run && request !== "doctor") {
      await this.kernel?.interrupt();
    }
    this.send(request);
  }

  dismiss(): void {
    this.report = "";
    this.changed.emit();
  }

  private send(request: Request): void {
    const kernel = this.kernel;
    if (kernel && this.commId) {
      kernel.sendShellMessage(
        KernelMessage.createMessage<KernelMessage.ICommMsgMsg<"shell">>({
          msgType: "comm_msg",
          channel: "shell",
          session: kernel.clientId,
          username: kernel.username,
          content: { comm_id: this.commId, data: { request } },
        }),
      );
    }
  }

  /** An idle kernel is silent, so a new page asks. A kernel without nb_ddp has no such comm. */
  private reconnect(): void {
    this.changed.emit();
    if (this.isConnected) {
      this.kernel
        ?.requestCommInfo({ target_name: TARGET })
        .then(({ content }) => {
          if (content.status === "ok") {
            this.commId = Object.keys(content.comms)[0] ?? null;
            this.endedCommId = null; // if the restart failed, that kernel is still ours
            this.send("watch");
          }
        })
        .catch(() => undefined); // the kernel went away, which its status tells
    }
  }

  private receive(message: KernelMessage.IMessage): void {
    const session = message.header.session;
    if (KernelMessage.isCommMsgMsg(message) && message.content.data?.[TARGET]) {
      if (message.content.comm_id === this.endedCommId) {
        return;
      }
      const snapshot = message.content.data[TARGET] as unknown as Snapshot;
      this.commId = message.content.comm_id;
      this.kernelSession = session;
      this.receivedAt = Date.now();
      if (snapshot.report) {
        this.report = snapshot.report.text;
        this.pending = null;
      } else if (snapshot.pool && !this.pool) {
        this.report = "";
      }
      this.pool = snapshot.pool;
      this.run = snapshot.run;
      this.changed.emit();
    } else if (
      this.kernelSession &&
      session !== this.kernelSession &&
      "msg_id" in message.parent_header
    ) {
      // Another page restarted the kernel, and this one was not told.
      this.forget(RESTARTED);
    }
  }

  private forget(reason: string): void {
    if (this.pool) {
      this.report = reason;
    }
    this.pool = this.run = this.pending = this.commId = this.kernelSession = null;
    this.changed.emit();
  }
}
