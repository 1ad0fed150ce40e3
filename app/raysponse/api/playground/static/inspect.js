// The dialog that shows a request: as a program, or as the prompt that it becomes.

import { json } from "./api.js";
import { $, button, copyButton, make } from "./dom.js";
import { asCurl, asPython } from "./snippets.js";

const FILE_DATA = /(;base64,[\w+/]{24})[\w+/=]{200,}/g;

export const showCurl = body => show("As curl", asCurl(body), "request.sh", "sh");
export const showPython = body => show("As Python", asPython(body), "request.py", "python");

export async function showPrompt(body) {
  const { prompt, input_tokens, settings, ignored } = await json("v1/responses/explain", { body });
  const given = Object.entries(settings).filter(([, setting]) => setting.source !== "fallback");
  const facts = [
    input_tokens && `${input_tokens} tokens`,
    ...given.map(([name, { value, source }]) => `${name} = ${JSON.stringify(value)} (${source})`),
    ...ignored.map(name => `${name} is ignored`),
  ];
  open("The prompt that the model reads", prompt, facts.filter(Boolean).join(" · "), [copyButton(() => prompt)]);
}

function show(title, program, filename, runner) {
  const shortened = program.replace(FILE_DATA, "$1…");
  const advice = `Attachments are shortened here. Download the whole, and run: ${runner} ${filename}`;
  const actions = [copyButton(() => program), button("Download", () => download(program, filename), "quiet")];
  open(title, shortened, shortened === program ? "" : advice, actions);
}

function open(title, text, note, actions) {
  $("dialog-title").textContent = title;
  $("dialog-note").textContent = note;
  $("dialog-actions").replaceChildren(...actions);
  $("shown").textContent = text;
  $("dialog").showModal();
}

function download(text, filename) {
  const href = URL.createObjectURL(new Blob([text]));
  make("a", { href, download: filename }).click();
  URL.revokeObjectURL(href);
}
