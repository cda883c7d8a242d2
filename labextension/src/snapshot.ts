/** What the kernel broadcasts. nb_ddp/views/snapshot.py makes these. */

/** A cell as the kernel knows it. Both are null for a file. */
export interface Origin {
  count: number | null;
  /** Null for a cell that ran before `%load_ext nb_ddp`. */
  cellId: string | null;
}

export interface Frame extends Origin {
  /** A file of the user's, from the notebook's folder. */
  file?: string | null;
  text: string;
  line: number;
  source: string;
  isUsers: boolean;
  /** In a stack: how often a recursion repeats it, and the library's frames that were left out. */
  times?: number;
  omittedAbove?: number;
}

export interface Usage {
  cpu?: number;
  ram?: number;
  gpu?: number;
  gpuUsed?: number;
  gpuTotal?: number;
}

/** The last three are shares of the time. */
export interface Pace {
  rate: string;
  data: number;
  computing: number;
  waiting: number;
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
  /** An older kernel does not send it. */
  pace?: Pace | null;
  /** Oldest first, a second apart. */
  usage: Usage[];
}

export interface Pool {
  /** Missing from a release whose kernel does not hear this sidebar's requests. */
  id?: number;
  label: string;
  isRehearsal: boolean;
  /** Empty for the kernel's own machine. */
  hosts: string[];
  uptime: number;
  damage: string | null;
  ranks: Rank[];
}

export interface Run extends Origin {
  seconds: number;
  activity: string;
  /** Empty while its cell runs. An older kernel sends none of these three. */
  whereabouts?: string[];
  detachedAs?: string;
  canLeave?: boolean;
}

export type Action = "stop" | "restart" | "doctor";

export interface Consent {
  givenUp: string[];
}

/** What the page sends. nb_ddp/jupyter/buttons.py takes it. */
export type Request =
  | { request: "watch" | "ping" | "cancel" | "background" | "interrupt" }
  | { request: "recall"; client: string; since: number; includesOwn: boolean }
  | ({ request: Action; pool: number | null } & Consent);

/** The action would cost these variables. */
export interface Question {
  request: Action;
  pool: number;
  held: { name: string; obstacle: string }[];
}

export interface Pending {
  request: Action;
  hasBegun: boolean;
}

export interface Snapshot {
  pool: Pool | null;
  run: Run | null;
  pending: Pending | null;
  question: Question | null;
  /** How the last pool ended. */
  news: string;
  /** About this notebook's detached runs. */
  uncollected?: string[];
  /** Sent once, as an action ends. */
  report: { request: Action; text: string } | null;
}
