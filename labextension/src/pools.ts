import type { INotebookTracker, NotebookPanel } from "@jupyterlab/notebook";
import type { Kernel, ServiceManager } from "@jupyterlab/services";
import { Signal } from "@lumino/signaling";

import { Watcher } from "./watcher";

/** A watcher for each Python kernel of the server. */
export class Pools {
  readonly changed = new Signal<this, void>(this);
  private readonly watchers = new Map<string, Watcher>();
  /** To kernels whose notebook is not open here. */
  private readonly connections = new Map<string, Kernel.IKernelConnection>();
  private isListing = false;

  constructor(
    private readonly tracker: INotebookTracker,
    private readonly services: ServiceManager.IManager,
  ) {
    // A closing notebook is still in the tracker while it says so.
    const update = () => queueMicrotask(() => this.update());
    const add = (notebook: NotebookPanel) => {
      notebook.sessionContext.kernelChanged.connect(update);
      notebook.disposed.connect(update);
      update();
    };
    tracker.forEach(add);
    tracker.widgetAdded.connect((_, notebook) => add(notebook));
    tracker.currentChanged.connect(update);
    services.kernels.runningChanged.connect(update);
    services.sessions.runningChanged.connect(update);
    services.kernelspecs.specsChanged.connect(update);
  }

  get notebook(): NotebookPanel | null {
    return this.tracker.currentWidget;
  }

  /** That of the current notebook's kernel, or of the one that it last had. */
  get current(): Watcher | undefined {
    const id = this.notebook?.sessionContext.session?.kernel?.id;
    const isIts = ({ path }: Watcher) => path === this.notebook?.context.path;
    return id ? this.find(id) : this.all.reverse().find(isIts);
  }

  /** The others that hold a pool, or have something to say of its end. */
  get others(): Watcher[] {
    const isWorthARow = (each: Watcher) => each.pool || (each.hadPool && each.news);
    return this.all.filter((each) => each !== this.current && isWorthARow(each));
  }

  get all(): Watcher[] {
    return [...this.watchers.values()];
  }

  find(kernelId: string): Watcher | undefined {
    return this.watchers.get(kernelId);
  }

  /** A server does not cull a kernel that has a connection, so ours last only while they show. */
  listAll(isListing: boolean): void {
    this.isListing = isListing;
    this.update();
    if (isListing) {
      void this.services.kernels.refreshRunning();
      void this.services.sessions.refreshRunning();
    }
  }

  private update(): void {
    const { kernels, kernelspecs, sessions } = this.services;
    const isPython = ({ name }: { name: string }) =>
      (kernelspecs.specs?.kernelspecs[name]?.language.toLowerCase() ?? "python") === "python";
    const running = new Map([...kernels.running()].filter(isPython).map((it) => [it.id, it]));
    const paths = new Map([...sessions.running()].map(({ kernel, path }) => [kernel?.id, path]));
    const open = new Map<string, NotebookPanel>();
    this.tracker.forEach((notebook) => {
      const kernel = notebook.sessionContext.session?.kernel;
      if (kernel && isPython(kernel) && (notebook === this.notebook || !open.has(kernel.id))) {
        open.set(kernel.id, notebook);
      }
    });

    for (const id of new Set([...this.watchers.keys(), ...running.keys(), ...open.keys()])) {
      const watcher = this.find(id) ?? this.add(id);
      const notebook = open.get(id);
      const model = running.get(id);
      const own = this.connect(id, this.isListing && !notebook ? model : undefined);
      watcher.path = notebook?.context.path ?? paths.get(id) ?? watcher.path;
      watcher.listenOn(notebook?.sessionContext.session?.kernel ?? own);
      watcher.notebook = notebook ?? null;
      if (!notebook && !model) {
        watcher.end();
        if (!watcher.news) {
          this.watchers.delete(id);
        }
      }
    }
    this.changed.emit();
  }

  /** With no model, it hangs up. */
  private connect(id: string, model?: Kernel.IModel): Kernel.IKernelConnection | null {
    if (!model || this.connections.get(id)?.isDisposed) {
      this.connections.get(id)?.dispose();
      this.connections.delete(id);
    } else if (!this.connections.has(id)) {
      this.connections.set(id, this.services.kernels.connectTo({ model, handleComms: false }));
    }
    return this.connections.get(id) ?? null;
  }

  private add(id: string): Watcher {
    const watcher = new Watcher(id);
    watcher.changed.connect(() => this.changed.emit());
    this.watchers.set(id, watcher);
    return watcher;
  }
}
