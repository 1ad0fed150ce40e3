// Files that go into a message whole, and their previews.

import { make } from "./dom.js";

const MAX_MIB = 40;  // As base64 it must fit in a request of 64 MiB.

export function kindOf(file) {
  const kind = file.type.split("/")[0];
  const isSource = /\.(svg|ts|mts)$/i.test(file.name);  // Browsers take these for images and videos.
  return ["image", "audio", "video"].includes(kind) && !isSource ? kind : "file";
}

export async function readAttachment(file) {
  if (file.size > MAX_MIB * 2 ** 20) throw new Error(`${file.name} is too large. A file may have ${MAX_MIB} MiB.`);
  const kind = kindOf(file);
  const url = await new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${file.name} can't be read.`));
    reader.readAsDataURL(kind === "file" ? new Blob([file]) : file);  // Without its type, the contents decide.
  });
  return { kind, name: file.name, bytes: file.size, url };
}

export function preview({ kind, name, bytes, url }) {
  if (kind === "image") return make("img", { src: url, alt: name, title: name });
  if (kind !== "file") return make(kind, { src: url, controls: true, title: name });
  const size = bytes < 1e6 ? `${Math.ceil(bytes / 1e3)} kB` : `${(bytes / 1e6).toFixed(1)} MB`;
  return fileCard(name, size);
}

export function fileCard(name, detail) {
  return make("span", { className: "file" }, make("b", {}, name), make("small", {}, detail));
}
