// The form of settings. Each is kept as the text that was typed, and read when a request is made.

import { $ } from "./dom.js";
import { chooseModel } from "./models.js";

const EXAMPLE_TOOL = {
  type: "function",
  name: "weather",
  description: "The weather in a city.",
  parameters: { type: "object", properties: { city: { type: "string" } }, required: ["city"] },
};

export function typedSettings() {
  return { model: $("model").value || undefined, ...Object.fromEntries(new FormData($("settings"))) };
}

export function showSettings(settings) {
  for (const field of $("settings").querySelectorAll("[name]")) field.value = settings[field.name] ?? "";
  chooseModel(settings.model);
}

export function readTools(settings) {
  return [parse(settings.tools, "Tools") ?? []].flat();
}

export function readMoreFields(settings) {
  const fields = parse(settings.more, "More fields") ?? {};
  if (fields.constructor !== Object) throw new Error('More fields: They should be an object, such as {"seed": 1}.');
  return fields;
}

/** Adds it to the user's own tools. */
export function addExampleTool() {
  const tools = readTools(typedSettings());
  if (tools.some(tool => tool?.name === EXAMPLE_TOOL.name)) return;
  $("settings").elements.tools.value = JSON.stringify([...tools, EXAMPLE_TOOL], null, 2);
}

function parse(text, label) {
  try {
    return text?.trim() ? JSON.parse(text) : null;
  } catch (error) {
    throw new Error(`${label}: This is not valid JSON. ${error.message}.`);
  }
}
