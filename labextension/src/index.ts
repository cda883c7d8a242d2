import {
  ILayoutRestorer,
  type JupyterFrontEnd,
  type JupyterFrontEndPlugin,
} from "@jupyterlab/application";
import { ICommandPalette } from "@jupyterlab/apputils";
import { INotebookTracker, type NotebookPanel } from "@jupyterlab/notebook";
import { IStatusBar } from "@jupyterlab/statusbar";
import { LabIcon } from "@jupyterlab/ui-components";

import { ACTIONS, addCommands, SHOW } from "./commands";
import { tendOutputs } from "./outputs";
import { Pools } from "./pools";
import { askQuestions } from "./questions";
import { Sidebar } from "./sidebar";
import { StatusItem } from "./status";
import { followTranscripts } from "./transcripts";
import { drawViews } from "./views";

const icon = new LabIcon({
  name: "nb_ddp:ranks",
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <path class="jp-icon3" fill="#616161" d="M2 3h4v3H2zm6 0h14v3H8zM2 8h4v3H2zm6 0h10v3H8zM2 13h4v3H2zm6
      0h13v3H8zM2 18h4v3H2zm6 0h7v3H8z"/></svg>`,
});

function activate(
  app: JupyterFrontEnd,
  tracker: INotebookTracker,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null,
): void {
  const tend = (notebook: NotebookPanel) => {
    tendOutputs(notebook);
    drawViews(notebook);
    followTranscripts(notebook, app.serviceManager.sessions);
  };
  tracker.forEach(tend);
  tracker.widgetAdded.connect((_, notebook) => tend(notebook));
  const pools = new Pools(tracker, app.serviceManager);
  askQuestions(pools);
  const sidebar = new Sidebar(app, pools);
  sidebar.id = "nb-ddp-sidebar";
  sidebar.title.icon = icon;
  sidebar.title.caption = "DDP Ranks";
  app.shell.add(sidebar, "right", { rank: 50 });
  restorer?.add(sidebar, sidebar.id);

  const show = () => {
    if (!sidebar.isVisible) {
      app.shell.activateById(sidebar.id);
    }
  };
  addCommands(app.commands, pools, show);
  for (const command of [SHOW, ...ACTIONS.map(({ id }) => id)]) {
    palette?.addItem({ command, category: "DDP" });
  }
  statusBar?.registerStatusItem("nb_ddp:status", {
    item: new StatusItem(pools, show),
    align: "left",
    rank: 100,
  });
}

const plugin: JupyterFrontEndPlugin<void> = {
  id: "nb_ddp:sidebar",
  description: "Shows what each rank of a notebook's pool is doing.",
  autoStart: true,
  requires: [INotebookTracker],
  // Notebook 7 lacks some of these.
  optional: [ICommandPalette, IStatusBar, ILayoutRestorer],
  activate,
};

export default plugin;
