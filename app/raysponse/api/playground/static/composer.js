// The message box, with the draft's attachments and the chat's documents.

import { fileCard, preview } from "./attachments.js";
import { $, make, removeButton } from "./dom.js";

const STOP_DELAY_MS = 600;
const DOCUMENT_STATES = { uploading: "Uploading…", indexing: "Indexing…", ready: "Searched in this chat" };

/** `actions` has send, stop, type and attach. */
export function connectComposer(actions) {
  $("composer").onsubmit = event => {
    event.preventDefault();
    actions.send();
  };
  $("stop").onclick = actions.stop;
  $("text").oninput = () => actions.type($("text").value);
  $("text").onkeydown = event => {
    const hasNoShiftKey = matchMedia("(hover: none)").matches;  // On a phone, Enter makes a new line.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || hasNoShiftKey) return;
    event.preventDefault();
    actions.send();
  };

  $("attach").onclick = () => $("files").click();
  $("files").onchange = () => {
    actions.attach([...$("files").files]);
    $("files").value = "";
  };
  const take = (event, { files, types }) => {
    if (!files.length || (event.type === "paste" && types.includes("text/plain"))) return;
    event.preventDefault();
    actions.attach([...files]);
  };
  $("text").onpaste = event => take(event, event.clipboardData);
  document.ondrop = event => take(event, event.dataTransfer);
  document.ondragover = event => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  };
}

/** `actions` has detach and removeDocument. */
export function showComposer({ draft, documents }, isRunning, actions) {
  if ($("text").value !== draft.text) $("text").value = draft.text;
  $("attachments").replaceChildren(...draft.attachments.map(attachment => {
    const remove = removeButton(`Remove ${attachment.name}`, () => actions.detach(attachment));
    return make("div", { className: "chip" }, preview(attachment), remove);
  }));
  $("documents").replaceChildren(...documents.map(entry => {
    const card = fileCard(entry.name, entry.error ?? DOCUMENT_STATES[entry.state]);
    const remove = removeButton(`Remove ${entry.name}`, () => actions.removeDocument(entry));
    remove.hidden = entry.state === "uploading";  // It has no id to delete yet.
    return make("div", { className: `chip ${entry.state}` }, card, remove);
  }));

  if (isRunning && $("stop").hidden) {
    // Stop takes the place of Send, where the second half of a double click would hit it.
    $("stop").disabled = true;
    setTimeout(() => $("stop").disabled = false, STOP_DELAY_MS);
  }
  $("stop").hidden = !isRunning;
  $("send").hidden = isRunning;
}
