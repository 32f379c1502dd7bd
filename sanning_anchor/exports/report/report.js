"use strict";
// Recorded text only ever reaches the page through append(), which makes text nodes of strings.

const TITLES = {
  start: "What went in", end: "What came out", error: "The error", action: "What the agent chose",
  finish: "The agent's answer", artifact: "A file", unreadable: "A file that was not read",
  closed: "The run's closing record",
};
const ROLES = { human: "User", ai: "Model", tool: "Tool result", system: "System" };
const MAIN = ["inputs", "input", "messages", "prompts", "query", "outputs", "output", "error", "action", "finish"];
// These would make an amount or a name read otherwise than it was recorded.
const REORDERING = /[\u202a-\u202e\u2066-\u2069]/g;
const ITEMS_AT_ONCE = 20;
const TEXT_AT_ONCE = 20000;
const shelves = new WeakMap();

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  const spelled = (mark) => `\\u${mark.charCodeAt(0).toString(16)}`;
  made.append(...children.map((each) => (typeof each === "string" ? each.replace(REORDERING, spelled) : each)));
  return made;
}

function folded(label, build) {
  const details = element("details", "", element("summary", "", label));
  details.addEventListener("toggle", () => details.append(build()), { once: true });
  return details;
}

async function unpack(run) {
  const bytes = Uint8Array.from(atob(run.dataset.contents), (each) => each.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function text(value, tag = "div") {
  const shown = element(tag, "text", value.slice(0, TEXT_AT_ONCE));
  if (value.length <= TEXT_AT_ONCE) return shown;
  const rest = value.slice(TEXT_AT_ONCE);
  return element("div", "", shown, folded(`${rest.length.toLocaleString()} more characters`, () => element(tag, "text", rest)));
}

const isEmpty = (value) => value === null || value === "" || (typeof value === "object" && !Object.keys(value).length);

function members(entries) {
  const filled = entries.filter(([, value]) => !isEmpty(value));
  if (filled.length === 1 && typeof filled[0][1] === "object" && MAIN.includes(filled[0][0])) return view(filled[0][1]);
  return element("dl", "members", ...filled.flatMap(([name, value]) => [element("dt", "", name), element("dd", "", view(value))]));
}

function list(items) {
  if (items.length === 1) return view(items[0]);
  const rows = (some) => {
    const box = element("div", "");
    for (const item of some) box.append(element("div", "item", view(item)));
    return box;
  };
  const earlier = items.length - ITEMS_AT_ONCE;
  if (earlier <= 0) return rows(items);
  return element("div", "", folded(`${earlier} earlier`, () => rows(items.slice(0, earlier))), rows(items.slice(earlier)));
}

function message(value) {
  const shown = element("div", "", element("div", "role", ROLES[value.type]));
  if (!isEmpty(value.content)) shown.append(view(value.content));
  for (const call of Array.isArray(value.tool_calls) ? value.tool_calls : []) {
    shown.append(members([["asks for", call?.name ?? null], ["with", call?.args ?? null]]));
  }
  if (value.artifact) shown.append(members([["artifact", value.artifact]]));
  return shown;
}

function view(value) {
  if (value === null || typeof value !== "object") return text(String(value));
  if (Array.isArray(value)) return list(value);
  if (Object.hasOwn(ROLES, value.type) && "content" in value) return message(value);
  if (value.type === "LLMResult" && value.generations) return view(value.generations);
  if (/^ChatGeneration/.test(value.type) && value.message) return view(value.message);
  if (value.type === "Document" && typeof value.page_content === "string") {
    return element("div", "", element("div", "role", "Document"), text(value.page_content), view(value.metadata ?? {}));
  }
  if (value.$py === "object" && value.fields) return view(value.fields);
  return members(Object.entries(value));
}

function readable(content) {
  try {
    const value = JSON.parse(content);
    const main = Object.entries(value).filter(([name]) => MAIN.includes(name));
    // A tool's input is recorded twice, as text and as arguments.
    const shown = main.filter(([name]) => name !== "input" || isEmpty(value.inputs ?? null));
    if (shown.length) return shown.length === 1 ? view(shown[0][1]) : members(shown);
    return isEmpty(value) ? null : view(value);
  } catch {
    return text(content);
  }
}

function recordView(shelf, [id, type, time, hash]) {
  const word = type.split(/[._]/).pop();
  const title = type.startsWith("langchain.") && Object.hasOwn(TITLES, word) ? TITLES[word] : type;
  const box = element("div", "", element("h3", "", title, element("small", "", time.replace("T", " ").replace("Z", " UTC"))));
  const held = shelf.records[id];
  const content = Array.isArray(held) ? held.map((piece) => shelf.pieces[piece]).join(shelf.joint) : null;
  const shown = content === null ? held : readable(content);
  if (shown) box.append(element("div", "value", shown));
  const facts = `event ${id}\nSHA-256 ${hash}\n\n`;
  box.append(folded("All of it, exactly as recorded", () => element("div", "value", text(facts + (content ?? ""), "pre"))));
  return box;
}

document.addEventListener("click", async (event) => {
  const step = event.target.closest(".step");
  if (!step) return;
  const opening = step.getAttribute("aria-expanded") !== "true";
  step.setAttribute("aria-expanded", opening);
  if (!opening) return step.nextElementSibling.remove();
  const panel = element("div", "panel");
  step.after(panel);
  const run = step.closest(".run");
  if (!shelves.has(run)) shelves.set(run, unpack(run));
  const shelf = await shelves.get(run);
  for (const record of step.dataset.records.split(";").filter(Boolean)) panel.append(recordView(shelf, record.split(",")));
});

addEventListener("hashchange", () => document.getElementById(location.hash.slice(1))?.setAttribute("open", ""));
addEventListener("beforeprint", () => document.querySelectorAll("details.run").forEach((run) => { run.open = true; }));
