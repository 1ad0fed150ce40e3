// The entries of the open chat. Each keeps its elements, so that a selection or an open section survives an update.

import { preview } from "./attachments.js";
import { isRefused, textOf } from "./chat.js";
import { $, button, copyButton, make } from "./dom.js";
import { itemView } from "./items.js";

const NEAR_END_PX = 40;
const MARKS = {
  stopped: "You stopped this reply.",
  broken: "The connection broke before this reply was complete.",
  incomplete: "This reply was cut off at the limit of tokens.",
};

const views = new WeakMap();
let followsEnd = true;
let lastTop = 0;

$("scroller").onscroll = ({ target }) => {
  const isAtEnd = target.scrollHeight - target.scrollTop - target.clientHeight < NEAR_END_PX;
  if (isAtEnd || target.scrollTop < lastTop) followsEnd = isAtEnd;
  lastTop = target.scrollTop;
};
const resizes = new ResizeObserver(() => followsEnd && scrollToEnd());
resizes.observe($("log"));
resizes.observe($("scroller"));

export function scrollToEnd() {
  followsEnd = true;
  $("scroller").scrollTop = $("scroller").scrollHeight;
}

/** `actions` has what the buttons do: answer, retry and edit. */
export function showEntries(entries, actions) {
  const elements = entries.map(entry => {
    if (!views.has(entry)) views.set(entry, (entry.role === "user" ? userView : replyView)(entry, actions));
    return views.get(entry).element;
  });
  for (const element of [...$("log").children]) {
    if (!elements.includes(element)) element.remove();
  }
  $("log").append(...elements.slice($("log").children.length));
  $("welcome").hidden = entries.length > 0;

  const lastMessage = entries.findLast(entry => entry.role === "user");
  const isIdle = entries.at(-1)?.state !== "running";
  entries.forEach((entry, index) => views.get(entry).update({
    isLast: index === entries.length - 1,
    next: entries[index + 1],
    isNextLast: index === entries.length - 2,
    canEdit: isIdle && entry === lastMessage,
  }));
}

/** Cheaper than `showEntries`, for each token. */
export function showProgress(reply) {
  views.get(reply)?.update({ isLast: true });
}

function userView(message, actions) {
  const previews = make("div", { className: "chips" }, ...message.attachments.map(preview));
  const bubble = message.text && make("div", { className: "bubble" }, message.text);
  const refused = make("span", { className: "tag" }, "Refused, and left out of the chat");
  const edit = button("Edit", () => actions.edit(message), "quiet");
  const footer = make("footer", { className: "row" }, refused, edit);
  const update = ({ next, canEdit }) => {
    refused.hidden = !isRefused(next);
    edit.hidden = !canEdit;
  };
  return { element: make("article", { className: "user" }, previews, bubble, footer), update };
}

function replyView(reply, actions) {
  const items = [];
  const body = make("div", {});
  const notes = make("div", { className: "notes" });
  const element = make("article", { className: "reply" }, body, notes);
  const update = place => {
    for (const item of reply.items.slice(items.length)) {
      items.push(itemView(item, reply, actions));
      body.append(items.at(-1).element);
    }
    for (const view of items) view.update(place);
    element.ariaBusy = reply.state === "running";
    notes.replaceChildren(...notesOn(reply, place.isLast, actions).filter(Boolean));
  };
  return { element, update };
}

function notesOn(reply, isLast, actions) {
  const note = (className, text) => text && make("p", { className }, text);
  const remarks = [
    reply.ignored.length && note("ignored", `Ignored by the server: ${reply.ignored.join(", ")}`),
    reply.unseen.length && note("ignored", `This model got only the name of ${reply.unseen.join(", ")}.`),
  ];
  if (reply.state === "running") return remarks;
  const text = reply.items.filter(item => item.type === "message").map(textOf).join("\n\n");
  const footer = make(
    "footer",
    { className: "row" },
    text && copyButton(() => text),
    isLast && button("Retry", actions.retry, reply.state === "completed" ? "quiet" : ""),
    make("span", { className: "speed" }, figuresOf(reply).join(" · ")),
  );
  return [note("error", reply.error?.message), note("ending", MARKS[reply.state]), ...remarks, footer];
}

function figuresOf({ model, usage, timing }) {
  const figures = [model];
  if (usage) {
    const cached = usage.input_tokens_details.cached_tokens;
    figures.push(`${usage.input_tokens} tokens in${cached ? ` (${cached} cached)` : ""}`, `${usage.output_tokens} out`);
  }
  if (timing) figures.push(`first in ${(timing.firstMs / 1000).toFixed(2)} s`);
  if (timing?.restMs && usage?.output_tokens > 1) {
    figures.push(`${((usage.output_tokens - 1) * 1000 / timing.restMs).toFixed(1)} tokens/s`);
  }
  return figures;
}
