// Fills a reply from the server's stream.

import { call, events, inPlainWords } from "./api.js";
import { textOf } from "./chat.js";

const TEXT_DELTAS = ["response.output_text.delta", "response.reasoning_text.delta"];
const CALL_DELTAS = {
  "response.function_call_arguments.delta": "arguments",
  "response.custom_tool_call_input.delta": "input",
  "response.mcp_call_arguments.delta": "arguments",
};

/** It never throws: the reply's state says how it ended. */
export async function streamReply(reply, body, signal, onChange) {
  const began = performance.now();
  let firstAt;
  try {
    const stream = await call("v1/responses", { body: { ...body, stream: true }, signal });
    reply.isAccepted = true;
    reply.ignored = ignoredIn(stream.headers);
    onChange();
    for await (const event of events(stream)) {
      if (event.type.endsWith(".delta")) firstAt ??= performance.now();
      apply(event, reply);
      onChange();
    }
  } catch (error) {
    if (!signal.aborted) fail(reply, error.message, error.status);
  }
  if (reply.state === "running") reply.state = signal.aborted ? "stopped" : "broken";
  if (firstAt) reply.timing = { firstMs: firstAt - began, restMs: performance.now() - firstAt };
}

function apply(event, reply) {
  const item = reply.items[event.output_index];
  if (event.type === "response.output_item.added") {
    reply.items[event.output_index] = event.item;
  } else if (event.type === "response.output_item.done") {
    Object.assign(item, event.item);  // In place, since the page knows an item by its identity.
  } else if (TEXT_DELTAS.includes(event.type)) {
    item.content = [{ text: textOf(item) + event.delta }];
  } else if (event.type in CALL_DELTAS) {
    item[CALL_DELTAS[event.type]] += event.delta;
  } else if (event.type === "error") {
    fail(reply, inPlainWords(event));
  } else if (event.type === "response.completed" || event.type === "response.incomplete") {
    reply.state = event.type.slice("response.".length);
    reply.usage = event.response.usage;
  }
}

function fail(reply, message, status = 0) {
  reply.state = "failed";
  reply.error = { message, status };
}

/** Many models are made to forget their earlier reasoning, which is no news to the user. */
function ignoredIn(headers) {
  const names = (headers.get("x-raysponse-ignored") ?? "").split(", ");
  return names.filter(name => name && name !== "input.reasoning").map(decodeURIComponent);
}
