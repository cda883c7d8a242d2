import type { JupyterFrontEnd } from "@jupyterlab/application";
import type { CodeEditor } from "@jupyterlab/codeeditor";
import { PathExt } from "@jupyterlab/coreutils";
import type { IDocumentWidget } from "@jupyterlab/docregistry";
import type { Widget } from "@lumino/widgets";
import * as React from "react";

import { findCell } from "./cells";
import type { Frame, Origin } from "./snapshot";
import type { Watcher } from "./watcher";

type Link = (() => Promise<void>) | null;
type OpenFile = IDocumentWidget<Widget & { editor?: CodeEditor.IEditor }>;

export const AppContext = React.createContext<JupyterFrontEnd | null>(null);

/** The action that shows a frame's line or a run's cell, if the page can reach it. */
export function useLink(watcher: Watcher, place: Frame | Origin | null): Link {
  const app = React.useContext(AppContext);
  const { notebook } = watcher;
  if (!app || !notebook || !place) {
    return null;
  }
  const frame = "line" in place ? place : null;
  if (frame?.file) {
    const path = PathExt.join(PathExt.dirname(watcher.path), frame.file);
    return path.startsWith("../") ? null : () => showFile(app, path, frame);
  }
  const index = findCell(watcher, place);
  if (index < 0) {
    return null;
  }
  return async () => {
    const { content } = notebook;
    const cell = content.widgets[index];
    app.shell.activateById(notebook.id);
    content.deselectAll();
    content.activeCellIndex = index;
    await content.scrollToItem(index);
    await cell.ready;
    content.mode = "edit";
    showLine(cell.editor, frame);
  };
}

async function showFile(app: JupyterFrontEnd, path: string, frame: Frame): Promise<void> {
  const opened: OpenFile | undefined = await app.commands.execute("docmanager:open", { path });
  await opened?.context.ready;
  showLine(opened?.content.editor, frame);
}

function showLine(editor: CodeEditor.IEditor | null | undefined, frame: Frame | null): void {
  const lines = editor?.model.sharedModel.getSource().split("\n") ?? [];
  editor?.setCursorPosition({ line: frame ? findLine(lines, frame) : 0, column: 0 });
  editor?.focus();
}

/** The text may have been edited since it ran, so this is the nearest line that has the source. */
function findLine(lines: string[], { line, source }: Frame): number {
  const distance = (index: number) => Math.abs(index - (line - 1));
  const matches = lines.flatMap((text, index) => (text.trim().startsWith(source) ? [index] : []));
  return matches.sort((a, b) => distance(a) - distance(b))[0] ?? Math.min(line, lines.length) - 1;
}
