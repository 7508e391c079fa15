// Keeps the overview's figures fresh, without moving anything that the user is about to use.
"use strict";
{
  const INTERVAL = 5000;
  const live = document.getElementById("moul-live");
  const stale = document.getElementById("moul-stale");
  let touched = -Infinity;

  const isInUse = () =>
    !getSelection().isCollapsed ||
    (performance.now() - touched < 2 * INTERVAL &&
      live.querySelector("form:hover, :focus") !== null);

  async function refresh() {
    if (!document.hidden && !isInUse()) {
      try {
        const response = await fetch(location.href, {
          headers: { "X-Moul-Refresh": "1" },
          redirect: "error", // To the login page.
          signal: AbortSignal.timeout(6 * INTERVAL),
        });
        const html = await response.text();
        if (response.ok && !isInUse()) live.innerHTML = html;
        stale.hidden = response.ok;
      } catch {
        stale.hidden = false;
      }
    }
    setTimeout(refresh, INTERVAL);
  }

  for (const type of ["pointermove", "keydown", "input"]) {
    live.addEventListener(type, () => (touched = performance.now()));
  }
  setTimeout(refresh, INTERVAL);
}
