import * as React from "react";

import { size } from "./format";
import { useLink } from "./links";
import type { Frame, Pace, Rank, Usage } from "./snapshot";
import type { Watcher } from "./watcher";

const HISTORY = 40;

function Place({ frame, watcher }: { frame: Frame; watcher: Watcher }) {
  const link = useLink(watcher, frame);
  const className = `nb-ddp-place ${frame.isUsers ? "" : "nb-ddp-quiet"}`;
  const text = frame.text + ((frame.times ?? 1) > 1 ? ` (${frame.times} times)` : "");
  return !link ? (
    <div className={className} title={frame.text}>
      {text}
    </div>
  ) : (
    <button className={`${className} nb-ddp-link`} title={frame.text} onClick={link}>
      {text}
    </button>
  );
}

/** The user's frames, with each stretch inside libraries folded. */
function Stack({ frames, watcher }: { frames: Frame[]; watcher: Watcher }) {
  const stretches: Frame[][] = [];
  frames.forEach((frame, index) => {
    if (!index || frame.isUsers || frames[index - 1].isUsers) {
      stretches.push([]);
    }
    stretches.at(-1)?.push(frame);
  });
  return stretches.map((stretch, index) => {
    const places = stretch.map((frame, at) => <Place key={at} frame={frame} watcher={watcher} />);
    const omitted = stretch[0].omittedAbove ?? 0;
    const count = omitted + stretch.length;
    return stretch[0].isUsers ? (
      <div key={index}>{places}</div>
    ) : (
      <details key={index} className="nb-ddp-quiet">
        <summary>{count === 1 ? "1 library frame" : `${count} library frames`}</summary>
        {omitted > 0 && <div className="nb-ddp-place">({omitted} outer ones are left out)</div>}
        {places}
      </details>
    );
  });
}

interface GaugeProps {
  name: string;
  history: (number | undefined)[];
  /** The least that the top of the graph stands for. */
  full: number;
  spell: (value: number) => string;
}

function Gauge({ name, history, full, spell }: GaugeProps) {
  const values = history.filter((value) => value !== undefined);
  const latest = history.at(-1);
  if (latest === undefined) {
    return null;
  }
  const top = Math.max(full, ...values);
  const left = HISTORY - values.length;
  const points = values.map((value, index) => `${left + index + 1},${10 - (10 * value) / top}`);
  return (
    <div className="nb-ddp-gauge">
      <span className="nb-ddp-quiet">{name}</span> {spell(latest)}
      <svg viewBox={`0 0 ${HISTORY} 10`} preserveAspectRatio="none" aria-hidden="true">
        <polygon points={`${left},10 ${points.join(" ")} ${HISTORY},10`} />
      </svg>
    </div>
  );
}

function Gauges({ usage }: { usage: Usage[] }) {
  const of = (key: keyof Usage) => usage.map((sample) => sample[key]);
  const percent = (value: number) => `${value}%`;
  const total = usage.at(-1)?.gpuTotal ?? 1;
  return (
    <div className="nb-ddp-gauges">
      <Gauge name="GPU" history={of("gpu")} full={100} spell={percent} />
      <Gauge name="VRAM" history={of("gpuUsed")} full={total} spell={size} />
      <Gauge name="CPU" history={of("cpu")} full={100} spell={percent} />
      <Gauge name="RAM" history={of("ram")} full={2 ** 30} spell={size} />
    </div>
  );
}

function Shares({ pace }: { pace: Pace }) {
  const shares = { data: pace.data, computing: pace.computing, "other ranks": pace.waiting };
  const entries = Object.entries(shares);
  return (
    <div className="nb-ddp-pace">
      <b>{pace.rate}</b>
      <div className="nb-ddp-pace-bar" aria-hidden="true">
        {entries.map(([name, share]) => (
          <span key={name} data-share={name} style={{ flexGrow: share }} />
        ))}
      </div>
      {entries.map(([name, share]) => (
        <span key={name} data-share={name}>
          {name} {Math.round(100 * share)}%
        </span>
      ))}
    </div>
  );
}

export function RankRow({ rank, watcher }: { rank: Rank; watcher: Watcher }) {
  const [isOpen, setOpen] = React.useState(false);
  const facts = [rank.device, rank.pid && `pid ${rank.pid}`, rank.host].filter(Boolean).join(" · ");
  return (
    <li className="nb-ddp-rank" data-state={rank.state} data-straggler={rank.isStraggler}>
      <button className="nb-ddp-rank-title" aria-expanded={isOpen} onClick={() => setOpen(!isOpen)}>
        <span className="nb-ddp-light" />
        <b>rank {rank.rank}</b>
        <span className="nb-ddp-rank-state">{rank.isStraggler ? "straggler" : rank.state}</span>
        {rank.progress !== null && (
          <>
            <progress value={rank.progress} aria-label={`Progress of rank ${rank.rank}`} />
            {Math.round(100 * rank.progress)}%
          </>
        )}
      </button>
      {rank.detail && <div className="nb-ddp-detail">{rank.detail}</div>}
      {rank.place && <Place frame={rank.place} watcher={watcher} />}
      <div className={`nb-ddp-quiet ${isOpen ? "" : "nb-ddp-facts"}`} title={facts}>
        {facts}
      </div>
      {rank.pace && <Shares pace={rank.pace} />}
      <Gauges usage={rank.usage} />
      {isOpen && (
        <div className="nb-ddp-inside">
          <h3>Stack</h3>
          <Stack frames={rank.stack} watcher={watcher} />
          {!rank.stack.length && (
            <span className="nb-ddp-quiet">
              {rank.state === "running" ? "It has not sent one yet." : "It is not in a cell."}
            </span>
          )}
          <h3>Last output</h3>
          {rank.output.length ? (
            <pre tabIndex={0}>{rank.output.join("\n")}</pre>
          ) : (
            <span className="nb-ddp-quiet">None in the last cell.</span>
          )}
        </div>
      )}
    </li>
  );
}
