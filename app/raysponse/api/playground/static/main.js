// Joins the parts of the page. The address names the open chat, so a reload and Back find it again.

import { access, setKey } from "./api.js";
import { newChat } from "./chat.js";
import { connectComposer, showComposer } from "./composer.js";
import { $ } from "./dom.js";
import { showCurl, showPrompt, showPython } from "./inspect.js";
import { loadModels, refreshModels } from "./models.js";
import { clearNotice, reporting } from "./notice.js";
import { closePanels, connectPanels, showChats } from "./panels.js";
import { Session } from "./session.js";
import { addExampleTool, showSettings, typedSettings } from "./settings.js";
import { listChats, loadChat, otherTabs } from "./storage.js";
import { scrollToEnd, showEntries, showProgress } from "./transcript.js";

const sessions = new Map();
let current;

const listener = {
  changed: session => session === current && show(),
  progressed: showProgress,
  saved: showList,
};

/** A handler that acts on the open chat, with the settings that are on the screen. */
function action(work) {
  return reporting((...values) => {
    clearNotice();
    current.chat.settings = typedSettings();
    return work(...values);
  });
}

const actions = {
  send: action(() => {
    scrollToEnd();
    return current.send();
  }),
  type: text => {
    current.chat.draft.text = text;
    current.saveSoon();
  },
  edit: action(message => {
    current.edit(message);
    $("text").focus();
  }),
  stop: () => current.stop(),
  retry: action(() => current.retry()),
  answer: action((reply, call, answer) => current.answer(reply, call, answer)),
  attach: action(files => current.attach(files)),
  detach: action(attachment => current.detach(attachment)),
  removeDocument: action(entry => current.removeDocument(entry)),
};

function show() {
  showEntries(current.chat.entries, actions);
  showComposer(current.chat, current.isRunning, actions);
}

async function showList() {
  showChats(await listChats(), current.chat.id, reporting(deleteChat));
}

async function sessionOf(id) {
  const chat = id && !sessions.has(id) && await loadChat(id);
  if (chat) sessions.set(id, new Session(chat, listener));
  return sessions.get(id);
}

/** A new chat begins with the settings of the one before. */
async function newSession() {
  const [latest] = await listChats();
  const before = current?.chat ?? (latest && await loadChat(latest.id));
  const session = new Session(newChat(before?.settings), listener);
  sessions.set(session.chat.id, session);
  return session;
}

async function openChat() {
  current = await sessionOf(location.hash.slice(1)) ?? await newSession();
  history.replaceState(null, "", `#${current.chat.id}`);
  showSettings(current.chat.settings);
  show();
  scrollToEnd();
  await showList();
}

async function deleteChat(id, title) {
  if (!confirm(`Delete “${title}”?`)) return;
  const session = await sessionOf(id);
  await session?.delete();
  sessions.delete(id);
  await (session === current ? openChat() : showList());
}

async function startChat() {
  history.pushState(null, "", "#");
  await openChat();
  clearNotice();
  closePanels();
  $("text").focus();
}

/** Another tab has changed this chat, so the copy here is stale. */
async function reloadChat(id) {
  if (!sessions.get(id)?.isBusy) sessions.delete(id);
  await (id === current.chat.id && !sessions.has(id) ? openChat() : showList());
}

async function useKey(event) {
  event.preventDefault();
  setKey($("key").value.trim());
  await loadModels();
  $("key-form").hidden = true;
  $("text").focus();
}

await openChat();
connectPanels();
connectComposer(actions);
addEventListener("hashchange", openChat);
addEventListener("focus", refreshModels);
otherTabs.onmessage = event => reloadChat(event.data);
access.addEventListener("locked", () => $("key-form").hidden = false);

const keepSettings = action(() => current.save());
$("settings").oninput = keepSettings;
$("model").onchange = () => {
  keepSettings();
  refreshModels();
};
$("example").onclick = action(() => {
  addExampleTool();
  return keepSettings();
});
$("new-chat").onclick = startChat;
$("key-form").onsubmit = action(useKey);
$("curl").onclick = action(() => showCurl(current.request()));
$("python").onclick = action(() => showPython(current.request()));
$("explain").onclick = action(() => showPrompt(current.request()));
document.body.inert = false;  // Until here, whatever was typed would be lost.
$("text").focus();
await reporting(loadModels)();
