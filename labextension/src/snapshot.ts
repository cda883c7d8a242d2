/** What the kernel broadcasts. nb_ddp/views/snapshot.py makes these. */

export interface Frame {
  text: string;
  line: number;
  /** The execution count of the cell that has this line. */
  count: number | null;
  isUsers: boolean;
}

export interface Usage {
  cpu?: number;
  ram?: number;
  gpu?: number;
  gpuUsed?: number;
  gpuTotal?: number;
}

export interface Rank {
  rank: number;
  state: "starting" | "idle" | "running" | "waiting" | "stopping" | "failed" | "dead";
  detail: string;
  pid: number | null;
  host: string;
  device: string;
  place: Frame | null;
  stack: Frame[];
  progress: number | null;
  output: string[];
  isStraggler: boolean;
  /** Oldest first, a second apart. */
  usage: Usage[];
}

export interface Pool {
  label: string;
  isRehearsal: boolean;
  /** Empty for the kernel's own machine. */
  hosts: string[];
  uptime: number;
  damage: string | null;
  ranks: Rank[];
}

export interface Run {
  cellId: string | null;
  count: number | null;
  seconds: number;
  activity: string;
}

export type Request = "watch" | "stop" | "restart" | "doctor";

export interface Snapshot {
  pool: Pool | null;
  run: Run | null;
  report: { request: Request; text: string } | null;
}
