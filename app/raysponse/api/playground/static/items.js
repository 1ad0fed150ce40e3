// A view for each item of a reply. A view is { element, update }, and `update` follows the item as it grows.

import { awaitsAnswer, isWhole, textOf } from "./chat.js";
import { showMarks, sourceList, sourcesOf, textWithMarks } from "./citations.js";
import { button, make } from "./dom.js";
import { MarkdownView } from "./markdown.js";

const VIEWS = {
  message: messageView,
  reasoning: reasoningView,
  file_search_call: searchView,
  web_search_call: searchView,
  mcp_list_tools: toolListView,
};

export function itemView(item, reply, actions) {
  return (VIEWS[item.type] ?? callView)(item, reply, actions);
}

function messageView(item, reply) {
  const markdown = new MarkdownView(() => showMarks(markdown.element, sourcesOf(item)));
  const element = make("div", { className: "message" }, markdown.element);
  const update = () => {
    markdown.show(textWithMarks(item));
    const sources = sourcesOf(item);
    if (sources.length && element.lastChild === markdown.element) element.append(sourceList(sources, reply.items));
  };
  return { element, update };
}

/** Open while the model thinks, and after that if nothing followed. */
function reasoningView(item, reply) {
  const summary = make("summary", {});
  const text = new Text();
  const element = make("details", { className: "reasoning" }, summary, make("div", {}, text));
  let wasLast;
  const update = () => {
    const isLast = reply.items.at(-1) === item;
    if (isLast !== wasLast) element.open = isLast;
    wasLast = isLast;
    summary.textContent = isLast && reply.state === "running" ? "Thinking…" : "Reasoning";
    text.appendData(textOf(item).slice(text.length));
  };
  return { element, update };
}

function searchView(item, reply) {
  const element = make("p", { className: "step" });
  const place = item.type === "file_search_call" ? "the documents" : "the web";
  const update = () => {
    const queries = item.queries ?? [item.action?.query];
    const query = queries[0] ? ` for “${queries.join("”, “")}”` : "";
    if (item.status === "failed") element.textContent = `The search of ${place} failed. ${errorOf(item)}`;
    else if (isWhole(item)) element.textContent = `Searched ${place}${query}`;
    else element.textContent = reply.state === "running" ? `Searching ${place}…` : `Began to search ${place}`;
  };
  return { element, update };
}

function toolListView(item) {
  const element = make("p", { className: "step" });
  const update = () => {
    element.textContent = errorOf(item) || `${item.server_label} offers ${item.tools.length} tools`;
  };
  return { element, update };
}

function callView(item, reply, actions) {
  const code = make("code", {});
  const outcome = make("div", { className: "outcome" });
  const element = make("div", { className: "call" }, make("b", {}, item.name ?? item.type), code, outcome);
  const form = answerForm(item, answer => actions.answer(reply, item, answer));
  const update = ({ isLast, next, isNextLast }) => {
    code.textContent = item.arguments ?? item.input ?? JSON.stringify(item.action ?? item.operation ?? item.actions);
    const isAnswered = item.id in reply.answers;
    if (awaitsAnswer(item) && !isAnswered && isLast && reply.state !== "running") {
      if (!form.isConnected) outcome.replaceChildren(form);
      return;
    }
    const result = isAnswered ? describeAnswer(reply.answers[item.id]) : item.output ?? errorOf(item);
    outcome.replaceChildren(result && `→ ${result}`);
    if (isAnswered && isNextLast && next.state !== "running" && !next.isAccepted) {
      outcome.append(make("span", { className: "tag" }, "Not delivered"));
    }
  };
  return { element, update };
}

function answerForm(item, answer) {
  if (item.type === "mcp_approval_request") {
    const approve = button("Approve", () => answer(true), "primary");
    return make("div", { className: "row" }, approve, button("Deny", () => answer(false)));
  }
  const field = make("input", { placeholder: "The tool's result", ariaLabel: `Result of ${item.name}` });
  const onsubmit = event => {
    event.preventDefault();
    answer(field.value);
  };
  return make("form", { className: "row", onsubmit }, field, make("button", { className: "primary" }, "Answer"));
}

function describeAnswer(answer) {
  if (typeof answer === "boolean") return answer ? "Approved" : "Denied";
  return answer || "(nothing)";
}

function errorOf({ error }) {
  if (!error) return "";
  return typeof error === "string" ? error : error.message ?? JSON.stringify(error);
}
