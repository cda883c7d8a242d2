import { Dialog } from "@jupyterlab/apputils";
import * as React from "react";

import { Sentence } from "./messages";
import type { Pools } from "./pools";
import type { Question } from "./snapshot";
import type { Watcher } from "./watcher";

/** Escape closes it. A click beside it does not: that may be the second half of a double click. */
class SteadyDialog extends Dialog<unknown> {
  handleEvent(event: Event): void {
    super.handleEvent(event);
    if (event instanceof KeyboardEvent && event.key === "Escape") {
      this.reject();
    }
  }
}

function dialogFor({ request, held }: Question, name: string): Dialog<unknown> {
  const verb = request === "stop" ? "Stop" : "Restart";
  const body = (
    <div className="nb-ddp-question">
      <p>These cannot be copied to the kernel, and would be lost:</p>
      <ul>
        {held.map(({ name, obstacle }) => (
          <li key={name}>
            <code>{name}</code> <Sentence text={`(${obstacle})`} />
          </li>
        ))}
      </ul>
    </div>
  );
  return new SteadyDialog({
    title: `${verb} the pool of ${name}?`,
    body,
    buttons: [
      Dialog.cancelButton(),
      Dialog.warnButton({ label: `${verb} and lose ${held.length > 1 ? "them" : "it"}` }),
    ],
    defaultButton: 0,
    hasClose: false,
  });
}

/** A dialog stands for as long as its kernel has the question, which another page may answer. */
export function askQuestions(pools: Pools): void {
  const open = new Map<Watcher, { dialog: Dialog<unknown>; about: string }>();

  async function ask(watcher: Watcher, question: Question): Promise<void> {
    const dialog = dialogFor(question, watcher.name);
    open.set(watcher, { dialog, about: JSON.stringify(question) });
    const { button } = await dialog.launch();
    if (open.get(watcher)?.dialog !== dialog) {
      return;
    }
    // The entry stays until the kernel has heard: a snapshot on its way still has the question.
    if (button.accept) {
      watcher.act(question.request, { givenUp: question.held.map(({ name }) => name) });
    } else {
      watcher.cancel();
    }
  }

  pools.changed.connect(() => {
    for (const [watcher, { dialog, about }] of open) {
      if (JSON.stringify(watcher.question) !== about) {
        open.delete(watcher);
        dialog.reject();
      }
    }
    for (const watcher of pools.all) {
      if (watcher.question && !open.has(watcher)) {
        void ask(watcher, watcher.question);
      }
    }
  });
}
