// The two side panels, which are drawers on a narrow screen, and the list of chats in one of them.

import { $, make, removeButton } from "./dom.js";

export function connectPanels() {
  $("show-chats").onclick = () => $("chats-panel").classList.add("open");
  $("show-settings").onclick = () => $("settings-panel").classList.add("open");
  $("shade").onclick = closePanels;
  document.onkeydown = event => {
    if (event.key === "Escape") closePanels();
  };
}

export function closePanels() {
  for (const panel of document.querySelectorAll(".panel")) panel.classList.remove("open");
}

let shown = "";

export function showChats(chats, currentId, onDelete) {
  const listed = JSON.stringify([currentId, chats]);
  if (listed === shown) return;  // Replacing a link between press and release would lose the click.
  shown = listed;
  $("chats").replaceChildren(...chats.map(({ id, title }) => {
    const ariaCurrent = id === currentId ? "page" : null;
    const link = make("a", { href: `#${id}`, title, ariaCurrent, onclick: closePanels }, title);
    return make("li", {}, link, removeButton(`Delete ${title}`, () => onDelete(id, title)));
  }));
}
