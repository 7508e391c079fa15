// Keeps a page's figures fresh, without moving anything that the user is about to use.
//
// The new HTML is merged into the page and does not replace it, so whatever is scrolled, focused,
// chosen or unfolded stays so. `identity` says which elements are the same.
"use strict";
{
  const INTERVAL_MS = 5000;
  const live = document.getElementById("moul-live");
  const stale = document.getElementById("moul-stale");
  let touchedAt = -Infinity;

  // A row that moved from under the pointer would have the wrong worker paused.
  const isInUse = () =>
    !getSelection().isCollapsed ||
    (performance.now() - touchedAt < 2 * INTERVAL_MS && live.querySelector("form:hover") !== null);

  // A control is the same only if it does the same, or the focused Retry would become Cancel.
  function identity(node) {
    const names = ["id", "data-key", "name", "value", "href"];
    const label = node.nodeName === "BUTTON" ? node.textContent : "";
    return JSON.stringify([node.nodeName, label, ...names.map((name) => node.getAttribute?.(name))]);
  }

  function mergeAttributes(old, fresh) {
    const isTheUsers = (name) => name === "open";
    for (const name of old.getAttributeNames()) {
      if (!fresh.hasAttribute(name) && !isTheUsers(name)) old.removeAttribute(name);
    }
    for (const { name, value } of fresh.attributes) {
      if (old.getAttribute(name) !== value && !isTheUsers(name)) old.setAttribute(name, value);
    }
  }

  function mergeChildren(old, fresh) {
    const unused = new Map();
    for (const node of old.childNodes) {
      if (!unused.has(identity(node))) unused.set(identity(node), []);
      unused.get(identity(node)).push(node);
    }
    const wanted = [...fresh.childNodes].map((node) => {
      const same = unused.get(identity(node))?.shift();
      if (same?.nodeType === Node.ELEMENT_NODE) {
        mergeAttributes(same, node);
        mergeChildren(same, node);
      } else if (same && same.data !== node.data) {
        same.data = node.data;
      }
      return same ?? node;
    });
    for (const node of [...unused.values()].flat()) node.remove();
    // An element that is moved forgets how far it was scrolled, so text is what gives way.
    wanted.forEach((node, place) => {
      while (node.nodeType === Node.ELEMENT_NODE && node.parentNode === old) {
        const inTheWay = old.childNodes[place];
        if (inTheWay.nodeType === Node.ELEMENT_NODE) break;
        inTheWay.remove();
      }
      if (old.childNodes[place] !== node) old.insertBefore(node, old.childNodes[place] ?? null);
    });
  }

  function show(html) {
    const focused = document.activeElement;
    const template = document.createElement("template");
    template.innerHTML = html;
    mergeChildren(live, template.content);
    const updated = document.getElementById("moul-updated");
    if (updated) stale.querySelector("time").textContent = updated.textContent;
    if (focused.isConnected && focused !== document.activeElement) {
      focused.focus({ preventScroll: true });
    }
  }

  async function refresh() {
    if (!document.hidden && !isInUse()) {
      try {
        const response = await fetch(location.href, {
          headers: { "X-Moul-Refresh": "1" },
          redirect: "error", // To the login page.
          signal: AbortSignal.timeout(6 * INTERVAL_MS),
        });
        const html = await response.text();
        if (response.ok && !isInUse()) show(html);
        stale.hidden = response.ok;
      } catch {
        stale.hidden = false;
      }
    }
    setTimeout(refresh, INTERVAL_MS);
  }

  live.addEventListener("pointermove", () => (touchedAt = performance.now()));
  setTimeout(refresh, INTERVAL_MS);
}
