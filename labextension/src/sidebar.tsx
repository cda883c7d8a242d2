import type { JupyterFrontEnd } from "@jupyterlab/application";
import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";

import { findCell, goToLine } from "./cells";
import { ACTIONS, STOP } from "./commands";
import { duration } from "./format";
import type { Pools } from "./pools";
import { RankRow } from "./rank";
import type { Pool, Rank } from "./snapshot";
import type { Watcher } from "./watcher";

const WATCH_EVERY_MS = 30_000;
// In a bigger pool, the row that matters may be scrolled away, so the heading names it.
const ROWS_IN_SIGHT = 4;

function Ranks({ label, ranks, watcher }: { label: string; ranks: Rank[]; watcher: Watcher }) {
  return (
    <ul aria-label={label}>
      {ranks.map((rank) => (
        <RankRow key={rank.rank} rank={rank} watcher={watcher} />
      ))}
    </ul>
  );
}

function HostGroup({ host, pool, watcher }: { host: string; pool: Pool; watcher: Watcher }) {
  const ranks = pool.ranks.filter((rank) => rank.host === host);
  const states = [...new Set(ranks.map(({ state }) => state))].join(", ");
  return (
    <details className="nb-ddp-host" open>
      <summary>
        <b>{host}</b> <span className="nb-ddp-quiet">· {states}</span>
      </summary>
      <Ranks label={`Ranks on ${host}`} ranks={ranks} watcher={watcher} />
    </details>
  );
}

function PoolView({ pool, watcher }: { pool: Pool; watcher: Watcher }) {
  const { run } = watcher;
  const index = run ? findCell(watcher, run.count) : -1;
  const cell = `cell ${run?.count ? `[${run.count}]` : ""}`;
  const callout = pool.ranks
    .filter(({ isStraggler, state }) => isStraggler || state === "failed" || state === "dead")
    .map(({ rank, isStraggler, state }) => `rank ${rank}: ${isStraggler ? "straggler" : state}`)
    .join(", ");
  const isStarting = pool.ranks.some((rank) => rank.state === "starting");
  return (
    <div className={watcher.isConnected ? "" : "nb-ddp-stale"}>
      <section className="nb-ddp-pool">
        <b>{pool.label}</b>{" "}
        <span className="nb-ddp-quiet nb-ddp-uptime">
          · up {duration(pool.uptime + watcher.age)}
        </span>
        <div>
          {!run && (pool.damage ? `Broken: ${pool.damage}` : isStarting ? "Starting" : "Ready")}
          {run && "Running "}
          {run && index >= 0 && (
            <button className="nb-ddp-link" onClick={() => goToLine(watcher, index, 1)}>
              {cell}
            </button>
          )}
          {run && ` for ${duration(run.seconds)}${run.activity && `: ${run.activity}`}`}
        </div>
        {pool.ranks.length > ROWS_IN_SIGHT && (
          <div className="nb-ddp-callout" title={callout}>
            {callout}
          </div>
        )}
      </section>
      {pool.isRehearsal && (
        <p className="nb-ddp-alert">
          Rehearsal: {pool.hosts.length ? "the hosts have" : "this machine has"} no GPU.
        </p>
      )}
      {pool.hosts.map((host) => (
        <HostGroup key={host} host={host} pool={pool} watcher={watcher} />
      ))}
      {!pool.hosts.length && <Ranks label="Ranks" ranks={pool.ranks} watcher={watcher} />}
    </div>
  );
}

function Messages({ watcher }: { watcher: Watcher }) {
  return (
    <div role="status">
      {watcher.pool && !watcher.isConnected && (
        <p className="nb-ddp-alert">No connection to the kernel. This is the last known state.</p>
      )}
      {watcher.pending && (
        <p className="nb-ddp-alert">
          Waiting for the kernel, which takes “{watcher.pending}” between cells.
        </p>
      )}
      {watcher.report && (
        <section className="nb-ddp-report">
          {watcher.report.split("\n").map((line, index) => (
            <p key={index} data-level={line.split(" ", 1)[0]}>
              {line.replace(/ {2,}/g, " · ")}
            </p>
          ))}
          <button className="nb-ddp-link" onClick={() => watcher.dismiss()}>
            Dismiss
          </button>
        </section>
      )}
    </div>
  );
}

function HowToBegin({ hasNotebook }: { hasNotebook: boolean }) {
  return (
    <section className="nb-ddp-empty">
      <b>{hasNotebook ? "This notebook has no pool." : "No notebook is open."}</b>
      <p>Load the extension in a cell:</p>
      <pre>%load_ext nb_ddp</pre>
      <p>Then run a cell on every GPU:</p>
      <pre>{"%%ddp\nprint(rank, device)"}</pre>
    </section>
  );
}

function Others({ app, watchers }: { app: JupyterFrontEnd; watchers: Watcher[] }) {
  return (
    <section className="nb-ddp-others">
      <h3>Other notebooks with a pool</h3>
      {watchers.map(({ notebook, pool, run, pending }) => (
        <div key={notebook.id} className="nb-ddp-other">
          <div>
            <button className="nb-ddp-link" onClick={() => app.shell.activateById(notebook.id)}>
              {notebook.title.label}
            </button>
            <div className="nb-ddp-quiet">
              {pool?.label} · {pending === "stop" ? "stopping" : run ? "running" : "idle"}
            </div>
          </div>
          <button
            className="jp-mod-styled jp-mod-warn"
            aria-label={`Stop the pool of ${notebook.title.label}`}
            onClick={() => app.commands.execute(STOP, { notebook: notebook.id })}
          >
            Stop
          </button>
        </div>
      ))}
    </section>
  );
}

/** The panel rests while it is hidden. */
export class Sidebar extends ReactWidget {
  private timer = 0;

  constructor(
    private readonly app: JupyterFrontEnd,
    private readonly pools: Pools,
  ) {
    super();
    this.addClass("nb-ddp-sidebar");
    let watched: Watcher | undefined;
    pools.changed.connect(() => {
      if (this.isVisible) {
        const current = pools.current?.pool && !pools.current.run ? pools.current : undefined;
        if (current !== watched) {
          watched = current;
          current?.watch();
        }
        this.update();
      }
    });
  }

  protected onAfterShow(): void {
    const watch = () => document.hidden || this.pools.current?.watch();
    window.clearInterval(this.timer);
    this.timer = window.setInterval(watch, WATCH_EVERY_MS);
    watch();
    this.update();
  }

  protected onAfterHide(): void {
    window.clearInterval(this.timer);
  }

  protected render() {
    const { commands } = this.app;
    const { current, others } = this.pools;
    return (
      <>
        <header>
          <h2>{current?.notebook.title.label ?? "Ranks"}</h2>
          {ACTIONS.map(({ id, label, icon }) => (
            <button
              key={id}
              title={label}
              aria-label={label}
              disabled={!commands.isEnabled(id)}
              onClick={() => commands.execute(id)}
            >
              <icon.react tag="span" width="16px" height="16px" />
            </button>
          ))}
        </header>
        <div className="nb-ddp-body">
          {current && <Messages watcher={current} />}
          {current?.pool ? (
            <PoolView key={current.notebook.id} pool={current.pool} watcher={current} />
          ) : (
            <HowToBegin hasNotebook={current !== undefined} />
          )}
          {others.length > 0 && <Others app={this.app} watchers={others} />}
        </div>
      </>
    );
  }
}
