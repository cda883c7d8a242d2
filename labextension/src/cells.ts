import type { Frame, Origin } from "./snapshot";
import type { Watcher } from "./watcher";

/** The index of the cell that ran, or -1. */
export function findCell({ notebook }: Watcher, origin: Origin | Frame): number {
  const cells = notebook?.content.widgets ?? [];
  if (origin.cellId || !("source" in origin)) {
    return cells.findIndex(({ model }) => model.id === origin.cellId);
  }
  // An earlier kernel has given the same number to another cell.
  return cells.findIndex(
    ({ model }) =>
      origin.count !== null &&
      "executionCount" in model &&
      model.executionCount === origin.count &&
      model.sharedModel.getSource().split("\n")[origin.line - 1]?.includes(origin.source),
  );
}
