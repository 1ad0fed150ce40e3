// A request as a program that runs as it is. The key is never in it.

import { API_URL, hasKey } from "./api.js";

const SDK_FIELDS = [
  "model", "input", "instructions", "reasoning", "temperature", "max_output_tokens", "tools", "tool_choice", "include",
  "store",
];
const KEY_COMMENT = "# Set the environment variable OPENAI_API_KEY to your key first.\n";

/** The body goes through stdin, since an image is too long for an argument. */
export function asCurl(body) {
  const lines = [
    `curl --silent --show-error '${API_URL}/responses'`,
    "--header 'Content-Type: application/json'",
    hasKey() && '--header "Authorization: Bearer $OPENAI_API_KEY"',
    "--data-binary @- <<'END'",
  ];
  const command = lines.filter(Boolean).join(" \\\n  ");
  return `${hasKey() ? KEY_COMMENT : ""}${command}\n${JSON.stringify(body, null, 2)}\nEND\n`;
}

export function asPython(body) {
  const fields = Object.entries(body).filter(([name, value]) => value !== undefined && name !== "stream");
  const known = fields.filter(([name]) => SDK_FIELDS.includes(name));
  const others = fields.filter(([name]) => !SDK_FIELDS.includes(name));
  if (others.length) known.push(["extra_body", Object.fromEntries(others)]);
  const lines = known.map(([name, value]) => `    ${name}=${literal(value, "    ")},\n`);
  return `${hasKey() ? KEY_COMMENT : ""}from openai import OpenAI

client = OpenAI(base_url="${API_URL}"${hasKey() ? "" : ', api_key="unused"'})
response = client.responses.create(
${lines.join("")})
for item in response.output:
    if item.type == "message":
        print(item.content[0].text)
    elif item.type == "function_call":
        print(f"{item.name}({item.arguments})")
    elif item.type != "reasoning":
        print(item.to_json())
`;
}

function literal(value, indent) {
  if (value === null) return "None";
  if (typeof value === "boolean") return value ? "True" : "False";
  if (typeof value !== "object") return JSON.stringify(value);
  const isList = Array.isArray(value);
  const [opening, closing] = isList ? "[]" : "{}";
  const inner = `${indent}    `;
  const members = Object.entries(value).map(([key, member]) => {
    return `${isList ? "" : `${JSON.stringify(key)}: `}${literal(member, inner)}`;
  });
  const oneLine = `${opening}${members.join(", ")}${closing}`;
  if (inner.length + oneLine.length <= 80 && !oneLine.includes("\n")) return oneLine;
  return `${opening}\n${members.map(member => `${inner}${member},\n`).join("")}${indent}${closing}`;
}
