import { bugIcon, LabIcon, moveDownIcon, refreshIcon, stopIcon } from "@jupyterlab/ui-components";
import type { CommandRegistry } from "@lumino/commands";

import type { Pools } from "./pools";
import type { Watcher } from "./watcher";

export const SHOW = "nb_ddp:show";
export const STOP = "nb_ddp:stop";

const powerIcon = new LabIcon({
  name: "nb_ddp:power",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" style="fill:none" stroke="#616161" stroke-width="2.2"
      d="M12 3v10M7 6.5a7.8 7.8 0 1 0 10 0"/></svg>`,
});

interface Command {
  id: string;
  label: string;
  icon: LabIcon;
  /** What it lacks, if anything. */
  obstacle: (watcher: Watcher) => string | null;
  act: (watcher: Watcher) => unknown;
}

function inTheWay({ pending, pool }: Watcher): string | null {
  if (pool && pool.id === undefined) {
    return "the kernel has an older nb_ddp than the server. Use `%ddp` in a cell";
  }
  return pending && `the kernel has yet to finish “${pending.request}”`;
}

const needsPool = (watcher: Watcher) => (watcher.pool ? inTheWay(watcher) : "there is no pool");

export const ACTIONS: Command[] = [
  {
    id: "nb_ddp:interrupt",
    label: "Interrupt the ranks",
    icon: stopIcon,
    obstacle: (watcher) => (watcher.run ? null : "they are not running a cell"),
    act: (watcher) => watcher.interrupt(),
  },
  {
    id: "nb_ddp:background",
    label: "Send the run to the background",
    icon: moveDownIcon,
    obstacle: ({ run }) => (run?.canLeave ? null : "no cell of the ranks is holding up the kernel"),
    act: (watcher) => watcher.sendToBackground(),
  },
  {
    id: "nb_ddp:restart",
    label: "Restart the pool",
    icon: refreshIcon,
    obstacle: needsPool,
    act: (watcher) => watcher.act("restart"),
  },
  {
    id: STOP,
    label: "Stop the pool",
    icon: powerIcon,
    obstacle: needsPool,
    act: (watcher) => watcher.act("stop"),
  },
  {
    id: "nb_ddp:doctor",
    label: "Doctor: check this machine",
    icon: bugIcon,
    obstacle: (watcher) => (watcher.isLoaded ? inTheWay(watcher) : "run `%load_ext nb_ddp` first"),
    act: (watcher) => watcher.act("doctor"),
  },
];

/** Why the action cannot be taken now, or null. */
export function obstacleTo(action: Command, watcher: Watcher | undefined): string | null {
  if (!watcher?.kernel) {
    return "it needs a notebook with a Python kernel";
  }
  return watcher.isConnected ? action.obstacle(watcher) : "there is no connection to the kernel";
}

/** Each action is on the current notebook, or on the argument `kernel` or `notebook`, an id. */
export function addCommands(commands: CommandRegistry, pools: Pools, show: () => void): void {
  const target = ({ kernel, notebook }: { kernel?: unknown; notebook?: unknown }) =>
    (kernel ?? notebook)
      ? pools.all.find((each) => (kernel ? each.id === kernel : each.notebook?.id === notebook))
      : pools.current;

  commands.addCommand(SHOW, { label: "Show the ranks", execute: show });
  for (const action of ACTIONS) {
    commands.addCommand(action.id, {
      label: action.label,
      isEnabled: (args) => !obstacleTo(action, target(args)),
      execute: (args) => {
        const watcher = target(args);
        if (watcher && !obstacleTo(action, watcher)) {
          show(); // that is where the answer appears
          return action.act(watcher);
        }
      },
    });
  }
}
