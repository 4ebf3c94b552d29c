// The conversation. Whatever comes from the user or the server enters the page as a text node, never as markup.

import { KeyNeeded, fetchStats, key, streamEvents } from "./api.js";
import { plotLoad } from "./load.js";

const POLL_MS = 1000;
const ENDINGS = { length: "reached the token limit", stopped: "stopped" };

const $ = (id) => document.getElementById(id);
let models = [];
let turns = [];
let replying = null; // the AbortController of the reply being written

function element(tag, className, ...children) {
  const made = document.createElement(tag);
  made.className = className;
  made.append(...children);
  return made;
}

function showControls() {
  const model = models.find(({ name }) => name === $("model").value);
  $("chat-mode").disabled = model?.chat === false;
  if ($("chat-mode").disabled) $("complete-mode").checked = true;
  const chatting = $("chat-mode").checked;
  const hint = chatting ? "Ask the model something." : "Write the start of a text, and the model continues it.";
  $("transcript").dataset.hint = model ? hint : "No model that generates text is ready.";
  $("prompt").placeholder = chatting ? "Message" : "Text to continue";
  $("system-field").hidden = !chatting;
  $("send").disabled = !model;
  $("send").hidden = replying !== null;
  $("stop").hidden = replying === null;
  if (key.get()) $("change-key").hidden = false;
}

function clear() {
  replying?.abort();
  turns = [];
  $("transcript").replaceChildren();
  $("notice").textContent = "";
  showControls();
}

function askForKey(refused) {
  $("change-key").hidden = false;
  $("key-hint").textContent = refused ? "The server refused that key." : "It is kept until you close this tab.";
  $("key-dialog").showModal();
}

// Keeps the newest text in view, unless the reader has scrolled away from it.
function following(change) {
  const log = $("transcript");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function samplingSettings() {
  const filled = [...new FormData($("sampling"))].filter(([, value]) => value !== "");
  return Object.fromEntries(filled.map(([name, value]) => [name, Number(value)]));
}

// Streams a reply into `text`, and its speed into `footer`.
async function writeReply(path, body, text, footer) {
  const start = performance.now();
  let first, facts = [], ending;
  try {
    for await (const { choices: [choice], usage } of streamEvents(path, body, replying.signal)) {
      if (!choice) continue;
      const now = performance.now();
      const tokens = usage.completion_tokens;
      first ??= { time: now, tokens };
      facts = [`first token ${Math.round(first.time - start)} ms`, `${tokens} ${tokens === 1 ? "token" : "tokens"}`];
      if (now > first.time && tokens > first.tokens) {
        facts.push(`${Math.round((1000 * (tokens - first.tokens)) / (now - first.time))} tokens/s`);
      }
      ending = ENDINGS[choice.finish_reason];
      following(() => {
        text.appendData(choice.text ?? choice.delta.content ?? "");
        footer.textContent = facts.join(" · ");
      });
    }
  } catch (error) {
    if (error.name !== "AbortError") throw error;
    ending = ENDINGS.stopped;
  }
  following(() => (footer.textContent = [...facts, ending].filter(Boolean).join(" · ")));
}

async function send() {
  const prompt = $("prompt").value;
  if (replying || $("send").disabled || !prompt.trim() || !$("sampling").reportValidity()) return;
  const chatting = $("chat-mode").checked;
  const conversation = turns;
  const question = { role: "user", content: prompt };
  const system = $("system").value ? [{ role: "system", content: $("system").value }] : [];
  const input = chatting ? { messages: [...system, ...conversation, question] } : { prompt };
  const body = { model: $("model").value, ...input, ...samplingSettings() };

  const text = new Text();
  const footer = element("footer", "");
  const reply = element("article", "reply", element("p", "", chatting ? "" : element("span", "given", prompt), text), footer);
  const shown = chatting ? [element("p", "user", prompt), reply] : [reply];
  reply.ariaBusy = "true";
  $("transcript").append(...shown);
  $("transcript").scrollTop = $("transcript").scrollHeight;
  $("prompt").value = $("notice").textContent = "";
  $("prompt").focus();
  replying = new AbortController();
  showControls();
  try {
    await writeReply(chatting ? "v1/chat/completions" : "v1/completions", body, text, footer);
    if (chatting) conversation.push(question, { role: "assistant", content: text.data });
  } catch (error) {
    for (const part of shown) part.remove();
    $("prompt").value ||= prompt;
    $("notice").textContent = error.message;
  } finally {
    reply.ariaBusy = "false";
    replying = null;
    showControls();
  }
}

function showModels(ready) {
  const names = (list) => JSON.stringify(list.map(({ name }) => name));
  if (names(ready) !== names(models)) {
    const chosen = $("model").value;
    $("model").replaceChildren(...ready.map(({ name }) => new Option(name, name, false, name === chosen)));
  }
  models = ready;
  showControls();
  const model = models[$("model").selectedIndex];
  if (model) plotLoad(model);
}

let refusedKey; // polling pauses until the key changes

async function poll() {
  const tried = key.get();
  if (document.hidden || tried === refusedKey) return;
  try {
    showModels((await fetchStats()).models);
    $("status").textContent = "";
  } catch (error) {
    $("status").textContent = error instanceof KeyNeeded ? "needs a key" : "offline";
    if (error instanceof KeyNeeded) {
      refusedKey = tried;
      askForKey(tried !== null);
    }
  }
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  send();
});
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  send();
});
document.addEventListener("keydown", (event) => event.key === "Escape" && replying?.abort());
$("stop").addEventListener("click", () => {
  replying?.abort();
  $("prompt").focus();
});
$("clear").addEventListener("click", clear);
$("model").addEventListener("change", () => {
  $("chat-mode").checked = true; // unless the model has no chat template
  showControls();
});
$("modes").addEventListener("change", showControls);
$("change-key").addEventListener("click", () => askForKey(false));
$("key-dialog").addEventListener("submit", () => {
  key.set($("key").value.trim());
  $("key").value = "";
  refusedKey = undefined;
  poll();
});

for (;;) {
  await poll();
  await new Promise((resume) => setTimeout(resume, POLL_MS));
}
