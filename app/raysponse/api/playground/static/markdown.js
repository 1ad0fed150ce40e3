// Shows a growing text as Markdown. The server renders it; what has come since then is shown as plain text.

import { access, json } from "./api.js";
import { copyButton, make, pause } from "./dom.js";

const MIN_PAUSE_MS = 200;
const PAUSE_PER_CHARACTER_MS = 0.1;  // A long text costs the server more, so it is rendered less often.
const NOTHING = { text: "", html: "" };
const BLOCKS = "p, ul, ol, li, blockquote, pre, pre > code, .code-block, h1, h2, h3, h4, h5, h6";

export class MarkdownView {
  element = make("div", { className: "markdown" });
  #text = "";
  #tail = new Text();
  #isRendering = false;
  #rendered = NOTHING;
  #onDrawn;

  constructor(onDrawn) {
    this.#onDrawn = onDrawn;
  }

  show(text) {
    if (text === this.#text) return;
    this.#text = text;
    if (!this.element.hasChildNodes()) this.#draw();
    this.#drawTail();
    if (!this.#isRendering) this.#render();
  }

  async #render() {
    this.#isRendering = true;
    try {
      while (this.#rendered.text !== this.#text) {
        const text = this.#text;
        const { html } = await json("playground/markdown", { body: { text } });
        this.#rendered = { text, html };
        this.#draw();
        await pause(MIN_PAUSE_MS + text.length * PAUSE_PER_CHARACTER_MS);
      }
    } catch (error) {
      if (!this.#text.startsWith(this.#rendered.text)) this.#rendered = NOTHING;
      this.#draw();
      if (error.status === 401) access.addEventListener("unlocked", () => this.#render(), { once: true });
      return;  // The rest stays plain, since asking again at every token wouldn't help.
    }
    this.#isRendering = false;
  }

  #draw() {
    this.element.innerHTML = this.#rendered.html;  // The server has escaped the text, and the page's policy runs none.
    for (const block of this.element.querySelectorAll("pre")) frame(block);
    let last = this.element;
    while (last.lastElementChild?.matches(BLOCKS)) last = last.lastElementChild;
    last.append(make("span", { className: "plain" }, this.#tail));
    this.#drawTail();
    this.#onDrawn();
  }

  #drawTail() {
    const { text } = this.#rendered;
    this.#tail.data = this.#text.startsWith(text) ? this.#text.slice(text.length) : "";
  }
}

function frame(block) {
  const language = block.firstElementChild.className.replace("language-", "");
  const bar = make("div", { className: "row" }, make("span", {}, language), copyButton(() => block.textContent));
  const framed = make("div", { className: "code-block" }, bar);
  block.replaceWith(framed);
  framed.append(block);
}
