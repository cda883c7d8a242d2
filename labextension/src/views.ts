/**
 * Draws a run's live view in a cell that is shown from its transcript.
 *
 * ipywidgets asks the kernel for the widgets that a page has missed, and a busy kernel does not
 * answer. So this reads the widget's messages itself, and runs the script that they bring.
 */

import type { NotebookPanel } from "@jupyterlab/notebook";
import { KernelMessage } from "@jupyterlab/services";
import { Widget } from "@lumino/widgets";

import { isUnfinished, type Output } from "./outputs";

const WIDGET = "application/vnd.jupyter.widget-view+json";
const VIEW = "application/vnd.nb-ddp.view+json";
const RUN_WIDGET = "nb_ddp.views.widget.RunWidget";

type State = Record<string, unknown>;

/** As much of anywidget's model as nb_ddp/views/widget.js uses. */
class Model {
  private readonly state: State = {};
  private readonly events = new EventTarget();

  get(name: string): unknown {
    return this.state[name];
  }

  update(state: State): void {
    Object.assign(this.state, state);
    Object.keys(state).forEach((name) => this.events.dispatchEvent(new Event(`change:${name}`)));
  }

  /** Waits for the whole state, and then keeps `el` up to date until the signal. */
  async draw(el: HTMLElement, signal: AbortSignal): Promise<void> {
    const on = (name: string, listener: (event: Event) => void) =>
      this.events.addEventListener(name, listener, { signal });
    if (!this.get("_esm")) {
      await new Promise((resolve) => on("change:_esm", resolve));
    }
    const url = URL.createObjectURL(new Blob([`${this.get("_esm")}`], { type: "text/javascript" }));
    const script = await import(/* webpackIgnore: true */ url);
    URL.revokeObjectURL(url);
    if (!signal.aborted) {
      el.appendChild(document.createElement("style")).textContent = `${this.get("_css")}`;
      const model = { get: (name: string) => this.get(name), on };
      signal.addEventListener("abort", script.default.render({ model, el }));
    }
  }
}

class View extends Widget {
  private drawing = new AbortController();

  constructor(private readonly modelOf: (id: string) => Model) {
    super();
  }

  async renderModel({ data }: { data: State }): Promise<void> {
    this.drawing.abort();
    this.drawing = new AbortController();
    this.node.replaceChildren();
    const { model_id: id } = data[VIEW] as { model_id: string };
    void this.modelOf(id).draw(this.node, this.drawing.signal);
  }

  dispose(): void {
    this.drawing.abort();
    super.dispose();
  }
}

/** If the output is a run's widget, this file will draw it. */
export function withOwnView(output: Output): Output {
  const { data } = output as { data?: Record<string, object> };
  const widget = isUnfinished(output) && data?.[WIDGET];
  return widget ? ({ ...output, data: { ...data, [VIEW]: widget } } as Output) : output;
}

export function drawViews(notebook: NotebookPanel): void {
  const models = new Map<string, Model>();
  function modelOf(id: string): Model {
    const model = models.get(id) ?? new Model();
    models.set(id, model);
    return model;
  }

  // It is safe in a notebook that is not trusted, since a file holds only the widget's id.
  const factory = { safe: true, mimeTypes: [VIEW], createRenderer: () => new View(modelOf) };
  notebook.content.rendermime.addFactory(factory, -20);
  notebook.sessionContext.iopubMessage.connect((_, message) => {
    if (KernelMessage.isCommOpenMsg(message) || KernelMessage.isCommMsgMsg(message)) {
      const { comm_id: id, data } = message.content;
      const state = data?.state as State | undefined;
      if (state && (models.has(id) || state._anywidget_id === RUN_WIDGET)) {
        modelOf(id).update(state);
        if (state.final) {
          models.delete(id);
        }
      }
    }
  }, notebook);
}
