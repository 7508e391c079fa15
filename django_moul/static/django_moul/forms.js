// Ticking jobs in the list, and ignoring the second half of a double click.
"use strict";
{
  // The server also acts only once on a form. This saves it the second request.
  const DOUBLE_CLICK_MS = 1500;
  let submittedAt = -Infinity;

  document.getElementById("moul").addEventListener("submit", (event) => {
    if (event.target.method !== "post") return;
    if (event.timeStamp - submittedAt < DOUBLE_CLICK_MS) event.preventDefault();
    else submittedAt = event.timeStamp;
  });

  const boxes = [...document.querySelectorAll("input.moul-tick")];
  const wholePage = document.getElementById("moul-whole-page");
  const allMatches = document.querySelector("input[name=select_across]");
  let lastClicked = null;

  function tick(someBoxes, isTicked) {
    for (const box of someBoxes) box.checked = isTicked;
    wholePage.checked = boxes.every((box) => box.checked);
    // Leaving out one job means that "all matches" is no longer what the user wants.
    if (allMatches && !wholePage.checked) allMatches.checked = false;
  }

  for (const control of [wholePage, allMatches]) {
    control?.addEventListener("change", () => tick(boxes, control.checked));
  }
  boxes.forEach((box, place) => {
    box.addEventListener("click", (event) => {
      const from = event.shiftKey && lastClicked !== null ? lastClicked : place;
      tick(boxes.slice(Math.min(from, place), Math.max(from, place) + 1), box.checked);
      lastClicked = place;
    });
  });
}
