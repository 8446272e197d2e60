"use strict";
// The theme, tips, copying, tabs and tables. Text from a user's file is only ever set as textContent.

const tip = document.getElementById("tip");

function showTip(text, event) {
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = "0";
  const below = event.clientY + 16;
  const fitsBelow = below + tip.offsetHeight <= innerHeight;
  tip.style.top = `${fitsBelow ? below : Math.max(event.clientY - tip.offsetHeight - 8, 0)}px`;
  tip.style.left = `${Math.max(Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 24), 0)}px`;
}

document.addEventListener("pointermove", (event) => {
  if (!event.target.matches?.(".slices")) showTip(event.target.dataset?.tip, event);
});
document.addEventListener("scroll", () => showTip(""), true);

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
prefersDark.addEventListener("change", () => document.dispatchEvent(new Event("themechange")));
document.getElementById("theme").addEventListener("click", () => {
  const root = document.documentElement.dataset;
  const isDark = root.theme ? root.theme === "dark" : prefersDark.matches;
  root.theme = isDark ? "light" : "dark";
  document.dispatchEvent(new Event("themechange"));
});

// navigator.clipboard is not allowed in a notebook's frame.
function copy(button) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", button.dataset.copy);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  getSelection().selectAllChildren(button);
  const isCopied = document.execCommand("copy");
  getSelection().removeAllRanges();
  document.removeEventListener("copy", fill);
  button.textContent = isCopied ? "Copied" : "Not copied";
  setTimeout(() => (button.textContent = "Copy"), 1500);
}

document.addEventListener("click", (event) => event.target.dataset?.copy && copy(event.target));

// A row must have every term. A name with its number is one term, so "TP 2" is neither "TP 24" nor "TP 1 × PP 2".
function termsOf(wanted) {
  const escaped = (word) => word.replace(/[^\p{L}\p{N}]/gu, (sign) => `\\u{${sign.codePointAt(0).toString(16)}}`);
  return Array.from(wanted.matchAll(/([^\s,×=]+)(?:[\s=]+(\d+)(?![^\s,×]))?/g), ([, word, number]) => {
    const source = number ? `${escaped(word)}[\\s=]*${number}(?!\\d)` : escaped(word).replace(/^(\p{L}+)(?=\d+$)/u, "$1\\s?");
    return new RegExp(source, "iu");
  });
}

function setUpTabs(tabs) {
  const [list, ...panels] = tabs.children;
  const buttons = [...list.children];
  const select = (chosen) =>
    buttons.forEach((button, at) => {
      button.setAttribute("aria-selected", at === chosen);
      panels[at].hidden = at !== chosen;
    });
  buttons.forEach((button, at) => button.addEventListener("click", () => select(at)));
  select(0);
}

function setUpTable(holder) {
  const body = holder.querySelector("tbody");
  const headers = [...holder.querySelectorAll("th")];
  const [filter, unfold] = ["input", ".unfold"].map((name) => holder.querySelector(name));
  const foldedTo = Number(holder.dataset.foldedTo);
  let isFolded = true;

  function refresh() {
    const terms = termsOf(filter.value);
    let matches = 0;
    for (const row of body.rows) {
      const texts = [...row.cells].filter((cell) => !cell.querySelector("button")).map((cell) => cell.textContent);
      const isMatch = terms.every((term) => texts.some((text) => term.test(text)));
      matches += isMatch;
      row.hidden = !isMatch || (isFolded && matches > foldedTo);
    }
    if (!unfold) return;
    unfold.disabled = matches <= foldedTo;
    unfold.textContent = isFolded || unfold.disabled ? `Show all ${matches}` : "Show fewer";
  }

  function sortBy(header, column) {
    const isText = header.classList.contains("text");
    const before = header.getAttribute("aria-sort");
    const sign = (before ? before === "descending" : isText) ? 1 : -1;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const rows = [...body.rows].sort((first, second) => {
      const [a, b] = [first.cells[column], second.cells[column]];
      const [x, y] = [a.dataset.value, b.dataset.value];
      if (x && y) return sign * (x - y);
      // An unknown comes last either way.
      if (x || y) return x ? -1 : 1;
      return sign * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
    });
    body.append(...rows);
    if (filter) refresh();
  }

  // Only a table that knows its figures as numbers can be put in their order.
  const isSortable = body.querySelector("[data-value]") !== null;
  headers.forEach((header, column) => {
    const button = header.querySelector("button");
    if (isSortable) button?.addEventListener("click", () => sortBy(header, column));
    else button?.setAttribute("disabled", "");
  });
  if (!filter) return;
  filter.addEventListener("input", refresh);
  unfold?.addEventListener("click", () => {
    isFolded = !isFolded;
    refresh();
  });
  refresh();
}

document.querySelectorAll(".tabs").forEach(setUpTabs);
document.querySelectorAll(".table").forEach(setUpTable);
