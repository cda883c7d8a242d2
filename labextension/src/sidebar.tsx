import type { JupyterFrontEnd } from "@jupyterlab/application";
import { ReactWidget } from "@jupyterlab/ui-components";
import * as React from "react";

import { ACTIONS, obstacleTo, STOP } from "./commands";
import { duration } from "./format";
import { AppContext, useLink } from "./links";
import { Messages, Sentence } from "./messages";
import type { Pools } from "./pools";
import { RankRow } from "./rank";
import type { Pool, Rank } from "./snapshot";
import type { Watcher } from "./watcher";

const WATCH_EVERY_MS = 30_000;
// In a bigger pool, the row that matters may be scrolled away, so the heading names it.
const ROWS_IN_SIGHT = 4;
const LOAD_FIRST = "Run `%load_ext nb_ddp` first.";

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
  const link = useLink(watcher, run);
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
          {link && (
            <button className="nb-ddp-link" onClick={link}>
              {cell}
            </button>
          )}
          {run && ` for ${duration(run.seconds)}${run.activity && `: ${run.activity}`}`}
          {run?.whereabouts?.map((words) => (
            <div key={words}>{words}</div>
          ))}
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

function NoPool({ pools: { notebook, current } }: { pools: Pools }) {
  return (
    <section className="nb-ddp-empty">
      <b>{notebook ? "This notebook has no pool." : "No notebook is open."}</b>
      {!current?.isLoaded && (
        <>
          <p>Load the extension in a cell. Doctor needs that too.</p>
          <pre>%load_ext nb_ddp</pre>
        </>
      )}
      {current?.isLoaded && current.hadPool ? (
        <p>
          <Sentence text="The next `%%ddp` cell starts a new one." />
        </p>
      ) : (
        <>
          <p>Then run a cell on every GPU:</p>
          <pre>{"%%ddp\nprint(rank, device)"}</pre>
        </>
      )}
    </section>
  );
}

function Other({ app, watcher }: { app: JupyterFrontEnd; watcher: Watcher }) {
  const { id, name, notebook, path, pool, run } = watcher;
  const state = run ? "running" : pool?.damage ? `broken: ${pool.damage}` : "idle";
  const open = () =>
    notebook
      ? app.shell.activateById(notebook.id)
      : app.commands.execute("docmanager:open", { path });
  return (
    <li aria-label={name}>
      <div className="nb-ddp-other">
        <div>
          {notebook || path.endsWith(".ipynb") ? (
            <button className="nb-ddp-link" title={path} onClick={open}>
              {name}
            </button>
          ) : (
            name
          )}
          <div className="nb-ddp-quiet">{pool && `${pool.label} · ${state}`}</div>
        </div>
        {pool && (
          <button
            className="jp-mod-styled jp-mod-warn"
            aria-label={`Stop the pool of ${name}`}
            disabled={!app.commands.isEnabled(STOP, { kernel: id })}
            onClick={({ detail }) => detail < 2 && app.commands.execute(STOP, { kernel: id })}
          >
            Stop
          </button>
        )}
      </div>
      <Messages watcher={watcher} />
    </li>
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
        pools.current?.lookForRuns();
        this.update();
      }
    });
  }

  protected onAfterShow(): void {
    const watch = () => document.hidden || this.pools.current?.watch();
    window.clearInterval(this.timer);
    this.timer = window.setInterval(watch, WATCH_EVERY_MS);
    watch();
    this.pools.listAll(true);
  }

  protected onAfterHide(): void {
    window.clearInterval(this.timer);
    this.pools.listAll(false);
  }

  protected render() {
    const { commands } = this.app;
    const { notebook, current, others } = this.pools;
    return (
      <AppContext.Provider value={this.app}>
        <header>
          <h2>{notebook?.title.label ?? "Ranks"}</h2>
          {ACTIONS.map((action) => {
            const obstacle = obstacleTo(action, current)?.replace(/`/g, "");
            return (
              <button
                key={action.id}
                title={obstacle ? `${action.label} (${obstacle})` : action.label}
                aria-label={action.label}
                disabled={Boolean(obstacle)}
                onClick={({ detail }) => detail < 2 && commands.execute(action.id)}
              >
                <action.icon.react tag="span" width="16px" height="16px" />
              </button>
            );
          })}
        </header>
        <div className="nb-ddp-body">
          {current && <Messages watcher={current} />}
          {current?.uncollected.map((words) => (
            <p key={words} className="nb-ddp-alert">
              <Sentence text={current.isLoaded ? words : `${words} ${LOAD_FIRST}`} />
            </p>
          ))}
          {current?.pool ? (
            <PoolView key={current.id} pool={current.pool} watcher={current} />
          ) : (
            <NoPool pools={this.pools} />
          )}
          {others.length > 0 && (
            <section className="nb-ddp-others">
              <h3>Other pools on this server</h3>
              <ul>
                {others.map((watcher) => (
                  <Other key={watcher.id} app={this.app} watcher={watcher} />
                ))}
              </ul>
            </section>
          )}
        </div>
      </AppContext.Provider>
    );
  }
}
