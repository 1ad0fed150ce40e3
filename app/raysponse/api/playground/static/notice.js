// The line above the message box, for a problem that belongs to no reply.

import { $, make, removeButton } from "./dom.js";
import { closePanels } from "./panels.js";

export function notify(message) {
  $("notice").replaceChildren(make("span", {}, message), removeButton("Dismiss", clearNotice));
  $("notice").hidden = false;
}

export function clearNotice() {
  $("notice").hidden = true;
}

/** Wraps a handler, so that its failure is shown. */
export function reporting(work) {
  return async (...values) => {
    try {
      await work(...values);
    } catch (error) {
      closePanels();  // An open drawer would hide the notice.
      notify(error.message);
    }
  };
}
