// A chat that is open in this tab, and all that can be done to it. Its reply goes on while another chat is shown.

import { kindOf, readAttachment } from "./attachments.js";
import { awaitsAnswer, newReply, titleOf } from "./chat.js";
import { addDocument, isPending, removeAllDocuments, removeDocument, resumeDocuments } from "./documents.js";
import { canSearch, canTake, whileWaking } from "./models.js";
import { streamReply } from "./reply.js";
import { buildRequest, unseenBy } from "./request.js";
import { deleteChat, saveChat } from "./storage.js";

const SAVE_PAUSE_MS = 500;

export class Session {
  #listener;
  #running = null;
  #saveTimer = null;
  #isDeleted = false;

  /** The listener has changed(session), progressed(reply) and saved(). */
  constructor(chat, listener) {
    this.chat = chat;
    this.#listener = listener;
    const last = chat.entries.at(-1);
    if (last?.state === "running") last.state = "broken";  // Its page was closed.
    resumeDocuments(chat, () => this.#changed());
  }

  get isRunning() {
    return this.#running !== null;
  }

  get isBusy() {
    return this.isRunning || this.#saveTimer !== null || this.chat.documents.some(isPending);
  }

  /** The request that Send would make, or else the latest. */
  request() {
    const message = this.#draftMessage();
    const { entries } = this.chat;
    if (message) return buildRequest(this.chat, [...entries, message]);
    if (entries.length) return buildRequest(this.chat, entries.slice(0, -1));
    return buildRequest(this.chat, [{ role: "user", text: "Hello!", attachments: [] }]);
  }

  async send() {
    const message = this.#draftMessage();
    if (!message || this.isRunning) return;
    const { model } = this.chat.settings;
    const unfit = message.attachments.find(one => !canTake(model, one.kind));
    if (unfit) throw new Error(`${model} takes no ${unfit.kind}s. Remove ${unfit.name}, or choose another model.`);
    const pending = this.chat.documents.find(isPending);
    if (pending) throw new Error(`${pending.name} is still being read. Send your message when it is ready.`);
    await this.#respond([...this.chat.entries, message], { text: "", attachments: [] });
  }

  /** The model goes on once each call of the reply has its answer. */
  async answer(reply, call, answer) {
    this.request();  // It throws if a setting can't be read, while the answer is still in its form.
    reply.answers[call.id] = answer;
    const isAnswered = reply.items.filter(awaitsAnswer).every(item => item.id in reply.answers);
    if (isAnswered) await this.#respond(this.chat.entries);
    else this.#changed();
  }

  async retry() {
    if (!this.isRunning) await this.#respond(this.chat.entries.slice(0, -1));
  }

  stop() {
    this.#running?.abort();
  }

  /** Takes a message and its replies out of the chat, and puts the message before the draft. */
  edit(message) {
    const { entries, draft } = this.chat;
    entries.splice(entries.indexOf(message));
    draft.text = [message.text, draft.text].filter(Boolean).join("\n\n");
    draft.attachments.unshift(...message.attachments);
    this.#changed();
  }

  /** A document is searched where the server can do that, and otherwise goes into the message. */
  async attach(files) {
    await Promise.all(files.map(async file => {
      if (kindOf(file) === "file" && canSearch()) return addDocument(this.chat, file, () => this.#changed());
      const attachment = await readAttachment(file);
      this.chat.draft.attachments.push(attachment);
      this.#changed();
    }));
  }

  detach(attachment) {
    const { draft } = this.chat;
    draft.attachments = draft.attachments.filter(other => other !== attachment);
    this.#changed();
  }

  async removeDocument(entry) {
    await removeDocument(this.chat, entry);
    this.#changed();
  }

  async delete() {
    await removeAllDocuments(this.chat);
    this.#isDeleted = true;
    this.stop();
    await deleteChat(this.chat.id);
  }

  async save() {
    clearTimeout(this.#saveTimer);
    this.#saveTimer = null;
    if (this.#isDeleted) return;
    await saveChat(this.chat, titleOf(this.chat));
    this.#listener.saved();
  }

  saveSoon() {
    this.#saveTimer ??= setTimeout(() => this.save(), SAVE_PAUSE_MS);
  }

  #draftMessage() {
    const { text, attachments } = this.chat.draft;
    return text.trim() || attachments.length ? { role: "user", text: text.trim(), attachments } : null;
  }

  /** If the request can't be built, the chat and its draft stay as they are. */
  async #respond(entries, draft = this.chat.draft) {
    const body = buildRequest(this.chat, entries);
    const reply = { ...newReply(body.model), unseen: unseenBy(body.model, entries) };
    Object.assign(this.chat, { entries: [...entries, reply], draft, updated: Date.now() });
    this.#running = new AbortController();
    this.#changed();
    await whileWaking(streamReply(reply, body, this.#running.signal, () => {
      this.#listener.progressed(reply);
      this.saveSoon();
    }));
    this.#running = null;
    this.#changed();
  }

  #changed() {
    this.#listener.changed(this);
    this.save();
  }
}
