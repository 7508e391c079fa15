// The element that {% job_progress %} draws. It follows its job for as long as it is on the page.
"use strict";
if (!customElements.get("moul-progress")) {
  const POLL_MS = 500;
  // Over HTTP/1.1 a browser opens six connections to a site, for all its tabs. Event streams must
  // leave some for everything else, so hidden tabs and any further bars poll instead.
  const MAX_STREAMS = 3;
  const REFUSALS = [400, 403, 404, 410];
  let streams = 0;

  class Progress extends HTMLElement {
    #cursor = 0;
    #isOver = false;
    #isFollowing = false;
    #closeStream = null;

    connectedCallback() {
      this.#follow();
    }

    disconnectedCallback() {
      this.#closeStream?.();
    }

    constructor() {
      super();
      this.addEventListener("click", (event) => {
        if (event.target.closest("button")) this.#cancel();
      });
    }

    get #isWanted() {
      return this.isConnected && !this.#isOver;
    }

    get #url() {
      return `${this.dataset.url}?cursor=${this.#cursor}`;
    }

    async #follow() {
      if (this.#isFollowing) return;
      this.#isFollowing = true;
      while (this.#isWanted) {
        // A browser does not say why an event stream failed, so a plain request comes between two.
        const update = await this.#poll();
        if (update?.more) continue;
        if (update && this.#isWanted && streams < MAX_STREAMS && !document.hidden) {
          await this.#listen();
        }
        if (this.#isWanted) await new Promise((resolve) => setTimeout(resolve, POLL_MS));
      }
      this.#isFollowing = false;
    }

    async #poll() {
      const response = await fetch(this.#url).catch(() => null);
      const body = await response?.json().catch(() => null);
      if (response?.ok && body) {
        this.#show(body);
        return body;
      }
      if (REFUSALS.includes(response?.status)) {
        const detail = body?.detail ?? this.dataset.failed;
        this.#end("error", detail, { status: response.status, detail });
      }
      return null; // The network or the server is down, and may come back.
    }

    // The browser resumes a dropped stream by itself. This ends when it gives up, or we close it.
    #listen() {
      return new Promise((resolve) => {
        const source = new EventSource(this.#url);
        const close = () => {
          source.close();
          document.removeEventListener("visibilitychange", close);
          this.#closeStream = null;
          streams -= 1;
          resolve();
        };
        streams += 1;
        this.#closeStream = close;
        document.addEventListener("visibilitychange", close);
        source.onmessage = (event) => this.#show(JSON.parse(event.data));
        source.onerror = () => source.readyState === EventSource.CLOSED && close();
      });
    }

    async #cancel() {
      const button = this.querySelector("button");
      button.disabled = true;
      const response = await fetch(this.#url, { method: "POST" }).catch(() => null);
      button.disabled = Boolean(response?.ok);
    }

    #show(update) {
      this.#cursor = update.cursor;
      this.#drawBar(update);
      if (update.reset) this.#fire("reset");
      for (const chunk of update.chunks) this.#fire("chunk", chunk);
      this.#fire("update", update);
      const phase = phaseOf(update);
      const message = phase === "running" && update.progress?.message;
      if (update.finished) this.#end(phase, this.dataset[phase], update);
      else this.#say(phase, message || this.dataset[phase]);
    }

    #drawBar({ state, progress }) {
      const bar = this.querySelector("progress");
      if (state === "completed") {
        bar.value = bar.max;
      } else if (progress?.total > 0) {
        bar.max = progress.total;
        bar.value = progress.done;
      } else {
        bar.removeAttribute("value");
      }
    }

    #say(phase, text) {
      this.dataset.phase = phase;
      const status = this.querySelector("[role=status]");
      // A screen reader would read it out again, even if the words were the same.
      if (status.textContent !== text) status.textContent = text;
    }

    #end(phase, text, detail) {
      this.#isOver = true;
      this.#closeStream?.();
      this.#say(phase, text);
      this.querySelector("button")?.remove();
      const bar = this.querySelector("progress");
      if (!bar.hasAttribute("value")) bar.value = 0; // Or it would go on moving.
      this.#fire(phase, detail);
    }

    #fire(name, detail) {
      this.dispatchEvent(new CustomEvent(`moul:${name}`, { bubbles: true, detail }));
    }
  }

  function phaseOf({ state, cancelled, finished, more, progress }) {
    if (finished && state === "completed") return "completed";
    if (finished) return cancelled ? "cancelled" : "failed";
    if (cancelled) return "cancelling";
    // A parent that waits for its children has their progress.
    return state === "executing" || more || (state === "waiting" && progress) ? "running" : "waiting";
  }

  customElements.define("moul-progress", Progress);
}
