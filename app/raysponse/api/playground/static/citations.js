// A message's citations: a number after each sentence that has one, and a list of the sources.

import { textOf } from "./chat.js";
import { make } from "./dom.js";

const MARK = /(⟦\d+⟧)/;  // Punctuation, so that Markdown's emphasis still ends before it.

const annotationsOf = item => (item.content ?? []).flatMap(part => part.annotations ?? []);
const keyOf = citation => citation.file_id ?? citation.url;
const endOf = citation => citation.end_index ?? citation.index;

/** One citation of each source, in the order of their numbers. */
export function sourcesOf(item) {
  return [...new Map(annotationsOf(item).map(citation => [keyOf(citation), citation])).values()];
}

export function textWithMarks(item) {
  const citations = annotationsOf(item);
  if (!citations.length) return textOf(item);
  const keys = sourcesOf(item).map(keyOf);
  const characters = [...textOf(item)];  // The server counts code points.
  for (const citation of citations) characters[endOf(citation) - 1] += `⟦${keys.indexOf(keyOf(citation)) + 1}⟧`;
  return characters.join("");
}

/** Turns the marks in rendered text into superscripts. */
export function showMarks(root, sources) {
  const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
  const marked = [];
  while (walker.nextNode()) {
    if (MARK.test(walker.currentNode.data)) marked.push(walker.currentNode);
  }
  for (const node of marked) {
    node.replaceWith(...node.data.split(MARK).map(piece => {
      const number = piece.slice(1, -1);
      const source = MARK.test(piece) && sources[number - 1];
      return source ? make("sup", { className: "mark", title: source.filename ?? source.url }, number) : piece;
    }));
  }
}

/** A file opens to the passages that the reply's searches found in it. */
export function sourceList(sources, items) {
  const results = items.flatMap(item => item.results ?? []);
  return make("ol", { className: "sources", ariaLabel: "Sources" }, ...sources.map(source => {
    if (source.url) return make("li", {}, link(source));
    const passages = new Set(results.filter(result => result.file_id === source.file_id).map(result => result.text));
    const quotes = [...passages].map(text => make("blockquote", {}, text));
    return make("li", {}, make("details", {}, make("summary", {}, source.filename), ...quotes));
  }));
}

function link({ url, title }) {
  if (!/^https?:\/\//i.test(url)) return title || url;
  return make("a", { href: url, target: "_blank", rel: "noopener noreferrer" }, title || url);
}
