// Small helpers for the page's elements.

export const $ = id => document.getElementById(id);

/** Strings become text nodes, so none can become markup. Children that are empty, null or false are left out. */
export function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

export function button(label, onclick, className = "") {
  return make("button", { type: "button", className, onclick }, label);
}

export function removeButton(label, onclick) {
  return Object.assign(button("×", onclick, "quiet remove"), { ariaLabel: label, title: label });
}

export function copyButton(getText) {
  const element = button("Copy", () => {
    // navigator.clipboard is missing on a page without TLS.
    const fill = event => {
      event.clipboardData.setData("text/plain", getText());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    element.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => element.textContent = "Copy", 1500);
  }, "quiet copy");
  return element;
}

export const pause = milliseconds => new Promise(resolve => setTimeout(resolve, milliseconds));
