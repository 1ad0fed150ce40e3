// Chats in the browser's IndexedDB. localStorage is too small for their images.

import { API_URL } from "./api.js";
import { notify } from "./notice.js";

const NAME = `raysponse ${API_URL}`;

/** Its messages are the ids of chats that other tabs have changed. */
export const otherTabs = new BroadcastChannel(NAME);

let database;

function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function open() {
  const request = indexedDB.open(NAME, 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("chats", { keyPath: "id" });
    request.result.createObjectStore("titles", { keyPath: "id" });  // The list loads these alone.
  };
  return result(request);
}

/** The result of the request that `work` returns. Where nothing can be stored, the page says so and goes on. */
async function transact(mode, work) {
  try {
    database ??= open();
    const transaction = (await database).transaction(["chats", "titles"], mode);
    const request = work(transaction.objectStore("chats"), transaction.objectStore("titles"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
    });
    return request.result;
  } catch {
    notify("This browser's storage is full or blocked, so the chat will be gone after a reload.");
  }
}

export const loadChat = id => transact("readonly", chats => chats.get(id));

/** The latest first. */
export async function listChats() {
  const listed = await transact("readonly", (_, titles) => titles.getAll()) ?? [];
  return listed.sort((one, other) => other.updated - one.updated);
}

/** Without a title it is not listed. */
export async function saveChat(chat, title) {
  await transact("readwrite", (chats, titles) => {
    if (title) titles.put({ id: chat.id, title, updated: chat.updated });
    else titles.delete(chat.id);
    return chats.put(chat);
  });
  otherTabs.postMessage(chat.id);
}

export async function deleteChat(id) {
  await transact("readwrite", (chats, titles) => {
    titles.delete(id);
    return chats.delete(id);
  });
  otherTabs.postMessage(id);
}
