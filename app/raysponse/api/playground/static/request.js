// The body of POST /v1/responses for a chat.

import { answerItem, awaitsAnswer, isRefused, isWhole, textOf } from "./chat.js";
import { canTake } from "./models.js";
import { readMoreFields, readTools } from "./settings.js";

/** The request that asks for the reply after these entries. It throws if a setting can't be read. */
export function buildRequest(chat, entries) {
  const { model, instructions, effort, temperature, limit } = chat.settings;
  const body = { model, input: inputOf(entries, model), store: false };
  if (instructions) body.instructions = instructions;
  if (effort) body.reasoning = { effort };
  if (temperature) body.temperature = Number(temperature);
  if (limit) body.max_output_tokens = Number(limit);

  const tools = readTools(chat.settings);
  if (chat.documents.some(one => one.state === "ready")) {
    // Left to choose, a small model answers without looking. Beside other tools, it has to choose.
    if (!tools.length) body.tool_choice = { type: "file_search" };
    tools.push({ type: "file_search", vector_store_ids: [chat.vectorStoreId] });
    body.include = ["file_search_call.results"];
  }
  if (tools.length) body.tools = tools;
  return { ...body, ...readMoreFields(chat.settings) };
}

/** The names of the attachments for which the model gets only a note. */
export function unseenBy(model, entries) {
  const attachments = entries.flatMap(entry => entry.attachments ?? []);
  return attachments.filter(one => !canTake(model, one.kind)).map(one => one.name);
}

function inputOf(entries, model) {
  return entries.flatMap((entry, index) => {
    if (entry.role === "assistant") return entry.items.flatMap(replayed).concat(answersOf(entry));
    // A message that the server refused would have every later one refused too.
    return isRefused(entries[index + 1]) ? [] : [userItem(entry, model)];
  });
}

function userItem({ text, attachments }, model) {
  if (!attachments.length) return { role: "user", content: text };
  const content = attachments.map(one => attachmentPart(one, model));
  if (text) content.push({ type: "input_text", text });
  return { role: "user", content };
}

function attachmentPart({ kind, name, url }, model) {
  if (!canTake(model, kind)) return { type: "input_text", text: `[${kind} ${name}, not available to you]` };
  if (kind === "file") return { type: "input_file", filename: name, file_data: url };
  return { type: `input_${kind}`, [`${kind}_url`]: url };
}

/** Text counts as far as it came, so the model knows what is on the screen. */
function replayed(item) {
  if (item.type !== "message" && item.type !== "reasoning") return isWhole(item) ? [item] : [];
  const text = textOf(item);
  if (!text) return [];
  if (item.type === "message") return [{ role: "assistant", content: text }];
  return [{ type: "reasoning", summary: [], content: [{ type: "reasoning_text", text }] }];
}

function answersOf({ items, answers }) {
  const answered = items.filter(item => awaitsAnswer(item) && item.id in answers);
  return answered.map(call => answerItem(call, answers[call.id]));
}
