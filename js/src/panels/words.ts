/** The labels of a vocabulary axis. They are fetched as they come into sight. */

import type { App } from "../app";

export class Words {
  private readonly known = new Map<number, string | null>();
  private wanted: number[] = [];

  constructor(private readonly app: App) {
    app.on(["state"], () => this.known.clear());
  }

  text(id: number): string | null {
    if (!this.known.has(id)) {
      this.known.set(id, null);
      if (this.wanted.push(id) === 1) queueMicrotask(() => void this.fetch());
    }
    return this.known.get(id) ?? null;
  }

  private async fetch(): Promise<void> {
    const ids = this.wanted;
    this.wanted = [];
    const { texts } = await this.app.ask("words", { ids }).catch(() => ({ texts: [] }));
    for (const [i, text] of texts.entries()) this.known.set(ids[i], text);
    if (texts.some((text) => text !== null)) this.app.emit("labels");
  }
}
