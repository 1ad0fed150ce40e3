// Calls to the server. A failure is an ApiError, whose message is for a person.

const BASE = new URL(".", location);
export const API_URL = new URL("v1", BASE).href;
const KEY = `${API_URL} key`;  // In sessionStorage, so it is forgotten with the tab.

/** Sends "locked" when the server wants another key, and "unlocked" when the user has given one. */
export const access = new EventTarget();
export const hasKey = () => sessionStorage.getItem(KEY) !== null;

export function setKey(key) {
  sessionStorage.setItem(KEY, key);
  access.dispatchEvent(new Event("unlocked"));
}

export class ApiError extends Error {
  /** The status is 0 if the server gave none. */
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

/** The body is JSON or a form. */
export async function call(path, { body, method = body ? "POST" : "GET", signal } = {}) {
  const headers = hasKey() ? { authorization: `Bearer ${sessionStorage.getItem(KEY)}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["content-type"] = "application/json";
    body = JSON.stringify(body);
  }
  const reply = await fetch(new URL(path, BASE), { method, headers, body, signal }).catch(() => {
    throw new ApiError("The server can't be reached. Check that it is running, and that you are online.");
  });
  if (reply.ok) return reply;
  if (reply.status === 401) access.dispatchEvent(new Event("locked"));
  const { error } = await reply.json().catch(() => ({}));
  throw new ApiError(inPlainWords(error, reply.status), reply.status);
}

export async function json(path, options) {
  const reply = await call(path, options);
  return reply.json();
}

/** A reply's server-sent events. They end early if the connection breaks. */
export async function* events(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const part = await reader.read().catch(() => ({ done: true }));
    if (part.done) return;
    const lines = (rest + part.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      if (line.startsWith("data: ")) yield JSON.parse(line.slice("data: ".length));
    }
  }
}

const SETTING_NAMES = { temperature: "Temperature", max_output_tokens: "Token limit", tools: "Tools" };

export function inPlainWords(error, status) {
  if (status === 401) return hasKey() ? "The server doesn't accept this API key." : "The server needs an API key.";
  if (status === 413) return "This is too large to send. Use a smaller file, or start a new chat.";
  if (!error?.message) return `The server, or a proxy before it, answered with the status ${status}. Try again.`;
  if (error.code === "context_length_exceeded") {
    return "This chat is longer than the model can read. Shorten the message, or start a new chat.";
  }
  // The server's message begins with the path of a field, such as input[2].content[0].
  const [, field, reason] = error.message.match(/^(\w+)\S*: (.*)$/s) ?? [];
  if (field === "input") return reason;
  return Object.hasOwn(SETTING_NAMES, field) ? `${SETTING_NAMES[field]}: ${reason}` : error.message;
}
