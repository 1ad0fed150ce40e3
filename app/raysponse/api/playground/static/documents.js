// A chat's documents: files on the server, in a vector store of the chat's own, which the model searches.

import { call, json } from "./api.js";
import { pause } from "./dom.js";

const POLL_MS = 500;

const newStores = new WeakMap();  // By chat, so that files that are added together share one.

export const isPending = entry => entry.state === "uploading" || entry.state === "indexing";

export async function addDocument(chat, file, onChange) {
  const entry = { name: file.name, id: null, state: "uploading", error: null };
  chat.documents.push(entry);
  onChange();
  await settle(entry, onChange, async () => {
    const form = new FormData();
    form.append("purpose", "assistants");
    form.append("file", file);
    entry.id = (await json("v1/files", { body: form })).id;
    chat.vectorStoreId ??= await createStore(chat);
    await call(`v1/vector_stores/${chat.vectorStoreId}/files`, { body: { file_id: entry.id } });
    entry.state = "indexing";
    onChange();
    await waitUntilIndexed(chat, entry);
  });
}

/** Takes up the documents that were under way when their page was closed. */
export function resumeDocuments(chat, onChange) {
  for (const entry of chat.documents.filter(isPending)) {
    settle(entry, onChange, async () => {
      if (entry.state === "uploading") throw new Error("Its upload was interrupted. Attach it again.");
      await waitUntilIndexed(chat, entry);
    });
  }
}

export async function removeDocument(chat, entry) {
  if (entry.id) await remove(`v1/files/${entry.id}`);
  chat.documents = chat.documents.filter(other => other !== entry);
}

export async function removeAllDocuments(chat) {
  await Promise.all(chat.documents.map(entry => removeDocument(chat, entry)));
  if (chat.vectorStoreId) await remove(`v1/vector_stores/${chat.vectorStoreId}`);
}

async function settle(entry, onChange, work) {
  try {
    await work();
    entry.state = "ready";
  } catch (error) {
    entry.state = "failed";
    entry.error = error.message;
  }
  onChange();
}

async function createStore(chat) {
  if (!newStores.has(chat)) newStores.set(chat, json("v1/vector_stores", { body: { name: "Playground" } }));
  try {
    return (await newStores.get(chat)).id;
  } finally {
    newStores.delete(chat);
  }
}

async function waitUntilIndexed(chat, entry) {
  while (true) {
    const file = await json(`v1/vector_stores/${chat.vectorStoreId}/files/${entry.id}`);
    if (file.status === "completed") return;
    if (file.status !== "in_progress") throw new Error(file.last_error?.message ?? "It was not indexed.");
    await pause(POLL_MS);
  }
}

async function remove(path) {
  try {
    await call(path, { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) throw error;
  }
}
