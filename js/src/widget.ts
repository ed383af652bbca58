/** The entry point in a notebook: an anywidget whose data stays in the kernel. */

import { mount } from "./shell";
import { type Box, GONE, type Host } from "./types";

interface Reply {
  id?: string;
  event?: string;
  result?: object;
  error?: string;
  width?: number;
}

interface Model {
  get<T>(key: string): T;
  set(key: string, value: unknown): void;
  save_changes(): void;
  send(message: object): void;
  on(event: string, listener: (reply: Reply, buffers: DataView[]) => void): void;
  off(event: string, listener: (reply: Reply, buffers: DataView[]) => void): void;
}

/** A cell that is moved loses its view, and gets a new one within this time. */
const GRACE_MS = 2000;

class Kernel implements Host {
  readonly live = true;
  gone = false;
  private changed = () => {};
  /** Every view of a widget hears every reply, so each marks its own requests. */
  private readonly mark = Math.random().toString(36).slice(2);
  private sent = 0;
  private refreshing = false;
  private readonly waiting = new Map<string, (reply: Reply, buffers: DataView[]) => void>();

  constructor(
    private readonly model: Model,
    private readonly signal: AbortSignal,
  ) {
    this.listen("msg:custom", (reply, buffers) => {
      if (reply.event === "grown") this.refresh();
      this.waiting.get(reply.id ?? "")?.(reply, buffers);
      this.waiting.delete(reply.id ?? "");
    });
    // JupyterLab's widget manager says this when the kernel restarts.
    this.listen("comm_live_update", () => this.tell({ event: "opened" }));
    this.tell({ event: "opened" });
    signal.addEventListener("abort", () =>
      setTimeout(() => this.tell({ event: "closed" }), GRACE_MS),
    );
  }

  get revision() {
    return this.model.get<number>("_revision");
  }

  get selection() {
    return this.model.get<number | null>("selection");
  }

  get box() {
    return this.model.get<Box | null>("_box");
  }

  choose(selection: number | null, box: Box | null): void {
    this.model.set("selection", selection);
    this.model.set("_box", box);
    this.delivering(() => this.model.save_changes());
  }

  request(method: string, args: object): Promise<unknown> {
    const id = `${this.mark}-${this.sent++}`;
    return new Promise((resolve, reject) => {
      this.waiting.set(id, ({ result, error, width }, [view]) => {
        if (error !== undefined) return reject(new Error(error));
        if (!width) return resolve(result);
        // The copy is aligned; the message's own buffer need not be.
        const bytes = view
          ? new Uint8Array(view.buffer, view.byteOffset, view.byteLength).slice()
          : new Uint8Array();
        resolve({ ...result, data: new (width === 8 ? Float64Array : Float32Array)(bytes.buffer) });
      });
      this.delivering(() => this.model.send({ id, method, args }));
    });
  }

  watch(listener: () => void): void {
    this.changed = listener;
    // One message sets several traits, one event after another; wait for them all.
    for (const key of ["_revision", "selection", "_box"])
      this.listen(`change:${key}`, () => queueMicrotask(listener));
  }

  /** The kernel frees what no view shows. */
  private tell(message: object): void {
    this.delivering(() => this.model.send({ ...message, view: this.mark }));
  }

  private delivering(send: () => void): void {
    const before = this.gone;
    try {
      send();
      this.gone = false;
    } catch {
      this.gone = true;
      for (const settle of this.waiting.values()) settle({ error: GONE }, []);
      this.waiting.clear();
    }
    if (this.gone !== before) this.changed();
  }

  private refresh(): void {
    if (this.refreshing) return void setTimeout(() => this.signal.aborted || this.refresh(), 1000);
    this.refreshing = true;
    const done = () => {
      this.refreshing = false;
    };
    this.request("refresh", {}).then(done, done);
  }

  private listen(event: string, listener: (reply: Reply, buffers: DataView[]) => void): void {
    this.model.on(event, listener);
    this.signal.addEventListener("abort", () => this.model.off(event, listener));
  }
}

export default {
  render({ model, el }: { model: Model; el: HTMLElement }) {
    const life = new AbortController();
    el.classList.add("ggnb-host");
    const root = mount(el, new Kernel(model, life.signal), life.signal, model.get("_picture"));
    const height = model.get<number | null>("_height");
    if (height) root.style.setProperty("--gg-height", `${height}px`);
    return () => life.abort();
  },
};
