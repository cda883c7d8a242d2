import * as React from "react";

import type { Watcher } from "./watcher";

/** Backticks mark code, as in every message of ours. */
export function Sentence({ text }: { text: string }) {
  const parts = text.split(/`([^`]+)`/);
  return <>{parts.map((part, index) => (index % 2 ? <code key={index}>{part}</code> : part))}</>;
}

/** A row of the doctor's is a level, a topic and a text that may go on in indented lines. */
function Finding({ row }: { row: string }) {
  const [, level, topic, text] = /^(ok|warning|problem) +(GPU \d+|\S+) +(.*)/s.exec(row) ?? [];
  return (
    <p data-level={level}>
      {level && (
        <>
          <b>{topic}</b> <span className="nb-ddp-quiet">{level}</span>
          <br />
        </>
      )}
      <Sentence text={(text ?? row).replace(/\n +/g, "\n")} />
    </p>
  );
}

const UNDER_WAY = { stop: "Stopping the pool", restart: "Restarting the pool", doctor: "Checking" };
const NAMES = { stop: "Stop", restart: "Restart", doctor: "Doctor" };

/** What is about to happen to a pool, and what has. */
export function Messages({ watcher }: { watcher: Watcher }) {
  const { pending, news, report } = watcher;
  const rows = [news, ...report.split(/\n(?! )/)].filter(Boolean);
  return (
    <div role="status">
      {watcher.pool && !watcher.isConnected && (
        <p className="nb-ddp-alert">No connection to the kernel. This is the last known state.</p>
      )}
      {pending?.hasBegun && <p className="nb-ddp-alert">{UNDER_WAY[pending.request]}…</p>}
      {pending && !pending.hasBegun && (
        <p className="nb-ddp-alert">
          “{NAMES[pending.request]}” waits for the running cell to end, and acts before the next.{" "}
          <button className="nb-ddp-link" onClick={() => watcher.cancel()}>
            Cancel
          </button>
        </p>
      )}
      {rows.length > 0 && (
        <section className="nb-ddp-report">
          {rows.map((row, index) => (
            <Finding key={index} row={row} />
          ))}
          <button className="nb-ddp-link" onClick={() => watcher.dismiss()}>
            Dismiss
          </button>
        </section>
      )}
    </div>
  );
}
