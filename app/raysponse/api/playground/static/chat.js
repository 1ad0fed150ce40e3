// A chat, which is plain data so that it can be stored.
//
// Its entries are the user's messages, { role: "user", text, attachments }, and the replies of `newReply`.

const TITLE_CHARACTERS = 80;
const REFUSALS = [400, 413];

export function newChat(settings) {
  return {
    id: crypto.getRandomValues(new BigUint64Array(1))[0].toString(36),
    updated: Date.now(),
    settings: { ...settings },
    entries: [],
    draft: { text: "", attachments: [] },
    documents: [],  // Those in its vector store.
    vectorStoreId: null,
  };
}

export function newReply(model) {
  return {
    role: "assistant",
    model,
    state: "running",  // Then completed, incomplete, stopped, broken or failed.
    isAccepted: false,  // Whether the server has answered the request with a 200.
    error: null,
    items: [],  // The response's output, as far as it came.
    answers: {},  // The user's answers to its calls, by the id of the call's item.
    ignored: [],
    unseen: [],  // The names of attachments that the model can't take.
    usage: null,
    timing: null,
  };
}

/** Empty while there is nothing worth listing. */
export function titleOf(chat) {
  const first = chat.entries[0] ?? chat.draft;
  const title = first.text.trim() || first.attachments[0]?.name || chat.documents[0]?.name || "";
  return title.slice(0, TITLE_CHARACTERS);
}

export const isRefused = reply => REFUSALS.includes(reply?.error?.status);

export function textOf(item) {
  return (item.content ?? []).map(part => part.text ?? "").join("");
}

/** A call that was cut off is shown, but can't be answered or sent back. */
export const isWhole = item => !["in_progress", "incomplete", "searching", "calling"].includes(item.status);

export function awaitsAnswer(item) {
  return ["function_call", "custom_tool_call", "mcp_approval_request"].includes(item.type) && isWhole(item);
}

export function answerItem(call, answer) {
  if (call.type === "mcp_approval_request") {
    return { type: "mcp_approval_response", approval_request_id: call.id, approve: answer };
  }
  return { type: `${call.type}_output`, call_id: call.call_id, output: answer };
}
