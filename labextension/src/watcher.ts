import type { NotebookPanel } from "@jupyterlab/notebook";
import { type Kernel, KernelMessage } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

import { send, TARGET } from "./requests";
import type { Action, Consent, Pending, Pool, Question, Request, Run, Snapshot } from "./snapshot";
import { storedRuns } from "./stored";

const RESTARTED = "The kernel was restarted";
const DIED = "The kernel died";
const GONE = "The kernel is gone";

/** What is known about one kernel's pool. */
export class Watcher {
  readonly changed = new Signal<this, void>(this);
  kernel: Kernel.IKernelConnection | null = null;
  /** Null unless it is open in this page. */
  notebook: NotebookPanel | null = null;
  path = "";
  pool: Pool | null = null;
  run: Run | null = null;
  pending: Pending | null = null;
  question: Question | null = null;
  uncollected: string[] = [];
  /** The answer to the last action. */
  report = "";
  /** This page has seen it with a pool. */
  hadPool = false;
  /** The kernel has loaded nb_ddp, and so can take requests. */
  private commId: string | null = null;
  /** A kernel that is being restarted may tell of its pool for some seconds more. */
  private endedCommId: string | null = null;
  private kernelSession: string | null = null;
  private receivedAt = 0;
  private lastNews = "";
  private isDismissed = false;
  private hasLookedForRuns = false;

  constructor(readonly id: string) {}

  get name(): string {
    return this.path.split("/").at(-1) || `Kernel ${this.id.slice(0, 8)}`;
  }

  /** How the last pool ended. */
  get news(): string {
    return this.isDismissed ? "" : this.lastNews;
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

  listenOn(kernel: Kernel.IKernelConnection | null): void {
    if (kernel !== this.kernel) {
      if (this.kernel) {
        Signal.disconnectBetween(this.kernel, this);
      }
      this.kernel = kernel;
      kernel?.iopubMessage.connect((_, message) => this.receive(message), this);
      kernel?.connectionStatusChanged.connect(() => this.reconnect(), this);
      kernel?.statusChanged.connect((_, status) => this.follow(status), this);
      this.reconnect();
    }
  }

  /** Keeps an idle pool's figures coming for a while. A busy kernel sends them unasked. */
  watch(): void {
    if (this.isLoaded && this.kernel?.status === "idle") {
      this.send({ request: "watch" });
    }
    this.hasLookedForRuns &&= this.uncollected.length === 0; // their states may have changed
    this.lookForRuns();
  }

  /** Asks once, when the kernel is idle. A kernel that has loaded nb_ddp tells of them itself. */
  lookForRuns(): void {
    if (!this.hasLookedForRuns && !this.isLoaded && this.kernel?.status === "idle") {
      this.hasLookedForRuns = true;
      const take = (runs: string[]) => {
        this.uncollected = this.isLoaded ? this.uncollected : runs;
        this.changed.emit();
      };
      storedRuns(this.kernel).then(take, () => (this.hasLookedForRuns = false));
    }
  }

  /** The kernel answers with a question if the action needs more consent than this. */
  act(request: Action, consent: Consent = { givenUp: [] }): void {
    this.pending = { request, hasBegun: false };
    this.dismiss();
    this.send({ request, pool: this.pool?.id ?? null, ...consent });
  }

  cancel(): void {
    this.send({ request: "cancel" });
  }

  interrupt(): void {
    this.send({ request: "interrupt" }); // only a run in the background heeds this
    if (!this.run?.whereabouts?.length) {
      void this.kernel?.interrupt();
    }
  }

  sendToBackground(): void {
    this.send({ request: "background" });
  }

  dismiss(): void {
    this.report = "";
    this.isDismissed = true;
    this.changed.emit();
  }

  /** The server no longer has this kernel. */
  end(): void {
    this.forget(GONE);
  }

  private send(request: Request): void {
    void send(this.kernel, request);
  }

  /** An idle kernel is silent, so a new connection asks. */
  private reconnect(): void {
    this.endedCommId = this.isConnected ? null : this.endedCommId; // the restart may have failed
    this.send({ request: "watch" });
    this.changed.emit();
  }

  private follow(status: Kernel.Status): void {
    if (status === "restarting") {
      this.endedCommId = this.commId ?? this.endedCommId;
      this.forget(RESTARTED);
    } else if (status === "autorestarting") {
      // A death is first announced as a restart.
      this.lastNews = this.lastNews.replace(RESTARTED, DIED);
      this.forget(DIED);
    } else if (status === "dead") {
      this.forget(GONE);
    } else if (status === "idle" && !this.hasLookedForRuns && !this.isLoaded) {
      this.changed.emit(); // a sidebar that shows this kernel looks for its runs now
    }
  }

  private receive(message: KernelMessage.IMessage): void {
    const session = message.header.session;
    if (KernelMessage.isCommMsgMsg(message) && message.content.data?.[TARGET]) {
      if (message.content.comm_id !== this.endedCommId) {
        this.commId = message.content.comm_id;
        this.kernelSession = session;
        this.take(message.content.data[TARGET] as unknown as Snapshot);
      }
    } else if (
      this.kernelSession &&
      session !== this.kernelSession &&
      "msg_id" in message.parent_header
    ) {
      // Another page restarted the kernel, and this one was not told.
      this.forget(RESTARTED);
    }
  }

  private take({ pool, run, pending, question, news, report, uncollected }: Snapshot): void {
    this.uncollected = uncollected ?? [];
    if (report) {
      this.report = news.includes(report.text) ? "" : report.text;
    } else if (pool && !this.pool) {
      this.report = "";
    }
    if (news || pool) {
      // Two restarts in a row have the same words.
      this.isDismissed &&= news === this.lastNews && pool?.id === this.pool?.id;
      this.lastNews = news;
    }
    Object.assign(this, { pool, run, pending, question, receivedAt: Date.now() });
    this.hadPool ||= pool !== null;
    this.changed.emit();
  }

  private forget(reason: string): void {
    if (this.pool) {
      const detached = this.run?.detachedAs;
      this.lastNews = detached
        ? `${reason}. Run ${detached} is detached, and outlives it.`
        : `${reason}, and its pool ended with it.`;
      this.isDismissed = false;
    }
    this.uncollected = [];
    this.hasLookedForRuns = false;
    this.pool = this.run = this.pending = this.question = this.commId = this.kernelSession = null;
    this.changed.emit();
  }
}
