// The served models: the list to choose from, and how far the chosen one has started.

import { call, events, json } from "./api.js";
import { $, button, make } from "./dom.js";
import { reporting } from "./notice.js";

const POLL_MS = 1500;

let cards = [];
let waiting = 0;  // Requests under way that may wake a model.
let poll;

const chatModels = () => cards.filter(card => !["embed", "rerank"].includes(card.task));
const cardOf = name => cards.find(card => card.id === name);
const statusOf = name => cardOf(name)?.status ?? { state: "ready" };

export const canSearch = () => cards.some(card => card.task === "embed");

/** Where the card doesn't say, the server decides. */
export function canTake(model, kind) {
  return kind === "file" || (cardOf(model)?.input_modalities?.includes(kind) ?? true);
}

export async function loadModels() {
  clearTimeout(poll);
  try {
    cards = (await json("v1/models")).data;
    chooseModel($("model").value);
  } finally {
    clearTimeout(poll);
    const { state } = statusOf($("model").value);
    if (state === "starting" || (waiting && state !== "ready")) poll = setTimeout(refreshModels, POLL_MS);
  }
}

/** For loads that the user didn't ask for. The next message shows what is wrong. */
export const refreshModels = () => loadModels().catch(() => {});

/** Selects this model, or the first if it is no longer served. */
export function chooseModel(name) {
  const names = cards.length ? chatModels().map(card => card.id) : [name].filter(Boolean);
  const listed = [...$("model").options].map(option => option.value);
  if (names.join() !== listed.join()) $("model").replaceChildren(...names.map(one => new Option(one, one)));
  $("model").value = names.includes(name) ? name : names[0];
  showStatus();
}

/** Shows the model's start for as long as a request waits for it. */
export async function whileWaking(request) {
  waiting += 1;
  refreshModels();
  try {
    await request;
  } finally {
    waiting -= 1;
    refreshModels();
  }
}

/** Only a request wakes a model. A streamed one outlasts any proxy's patience. */
async function wake(model) {
  const reply = await call("v1/responses", {
    body: { model, input: "Hi", max_output_tokens: 1, store: false, stream: true },
  });
  for await (const event of events(reply)) {
    if (event.type === "error") throw new Error(event.message);
  }
}

function showStatus() {
  const model = $("model").value;
  const status = statusOf(model);
  $("model-status").hidden = status.state === "ready";
  $("model-status").classList.toggle("error", status.state === "failed");
  $("model-status").replaceChildren(...describe(model, status));
}

function describe(model, { state, phase, progress, error }) {
  if (state === "ready") return [];
  if (state === "failed") return [make("span", {}, `This model failed to start. ${error ?? ""}`)];
  if (state === "asleep" && !waiting) {
    return [
      make("span", {}, "This model is asleep. A message wakes it, and the first may wait for its download."),
      button("Wake it now", reporting(() => whileWaking(wake(model)))),
    ];
  }
  const isCounted = typeof progress === "number";
  const details = [phase, isCounted && `${Math.floor(progress * 100)}%`].filter(Boolean).join(", ");
  return [
    make("span", {}, `Starting the model${details && `: ${details}`}. ${error ?? ""}`),
    make("progress", isCounted ? { value: progress } : {}),
  ];
}
